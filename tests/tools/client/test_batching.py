import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest

from agent_rl_proto.records import Task
from agent_rl_proto.transport import rpc
from agent_rl_proto.transport.server_config import ServerConfig
from agent_rl_proto.v1 import tool_pb2, tool_pb2_grpc
from agent_rl_tools.client.connection import Connection
from agent_rl_tools.conformance import Conformance
from agent_rl_tools.errors import StatusError
from agent_rl_tools.server.grpc_server import serve_handler
from agent_rl_tools.wire import MAX_RESULT_BYTES, SERVICE_NAME
from tests.tools.services import until

Answer = tool_pb2.CallManyResponse.Answer


def reply(text):
    return tool_pb2.CallResponse(parts=[tool_pb2.Part(text=text)], is_error=True)


@asynccontextmanager
async def connected(server, token=None):
    """Yields a function from a tool's name to its result's text."""
    async with server as address, rpc.open_channel(f"grpc://{address}") as channel:
        connection = Connection("test", channel, token)
        await connection.send("Describe", tool_pb2.DescribeRequest(), 30)

        async def call(name, timeout_s=30, arguments=""):
            request = tool_pb2.CallRequest(tool=name, arguments_json=arguments)
            return (await connection.send("Call", request, timeout_s)).parts[0].text

        call.connection = connection
        yield call


def ours(run):
    async def handle(method, payload, _):
        if method == "Describe":
            return tool_pb2.DescribeResponse(takes_many=True).SerializeToString()
        return reply(await run(tool_pb2.CallRequest.FromString(payload).tool)).SerializeToString()

    return serve_handler(handle, ServerConfig())


class Theirs(tool_pb2_grpc.ToolServiceServicer):
    def __init__(self, takes_many=True, edit=lambda answers: answers):
        self.takes_many, self.edit, self.sizes = takes_many, edit, []

    def served(self):
        return rpc.serving(SERVICE_NAME, tool_pb2_grpc.add_ToolServiceServicer_to_server, self)

    async def Describe(self, request, context):
        return tool_pb2.DescribeResponse(takes_many=self.takes_many, tools=[{"name": "echo"}])

    async def Call(self, request, context):
        self.sizes.append(1)
        return reply(request.tool)

    async def CallMany(self, request, context):
        self.sizes.append(len(request.calls))
        texts = (reply(tool_pb2.CallRequest.FromString(call).tool).SerializeToString() for call in request.calls)
        yield tool_pb2.CallManyResponse(answers=self.edit([Answer(index=n, response=r) for n, r in enumerate(texts)]))


@pytest.mark.parametrize(
    ("takes_many", "calls", "argument_bytes", "sizes"),
    [(True, 1, 0, [1]), (True, 70, 0, [6, 64]), (True, 5, 400_000, [1, 2, 2]), (False, 3, 0, [1, 1, 1])],
)
async def test_calls_made_together_share_a_request_and_get_their_own_answers(takes_many, calls, argument_bytes, sizes):
    service, names = Theirs(takes_many, edit=reversed), list(map(str, range(calls)))
    async with connected(service.served()) as call:
        assert await asyncio.gather(*(call(name, arguments="x" * argument_bytes) for name in names)) == names
    assert sorted(service.sizes) == sizes


async def test_a_call_that_fails_or_hangs_takes_no_other_with_it():
    async def run(name):
        if name == "broken":
            raise StatusError("INTERNAL", "it read the token hunter2")
        return await asyncio.Event().wait() if name == "hanging" else name

    async with connected(ours(run), token="hunter2") as call:
        hanging, broken, well = (asyncio.create_task(call(name, 3)) for name in ("hanging", "broken", "well"))
        assert await well == "well"
        with pytest.raises(StatusError, match=r"it read the token \*\*\*") as failure:
            await broken
        assert (failure.value.code, hanging.done()) == ("INTERNAL", False)
        with pytest.raises(StatusError, match="no answer within 3 s"):
            await hanging


async def test_cancelled_calls_spare_the_others_and_end_with_the_last_of_them():
    started, ended, gate = [], [], asyncio.Event()

    async def run(name):
        started.append(name)
        try:
            await (gate if name == "kept" else asyncio.Event()).wait()
        finally:
            ended.append(name)
        return name

    async with connected(ours(run)) as call:
        unsent, dropped, kept = (asyncio.create_task(call(name)) for name in ("unsent", "dropped", "kept"))
        await asyncio.sleep(0)
        unsent.cancel()
        await until(lambda: len(started) == 2)
        dropped.cancel()
        gate.set()
        assert await kept == "kept"
        await until(lambda: len(ended) == 2)
    assert started == ["dropped", "kept"]


async def test_results_of_the_greatest_size_arrive_together():
    text = "x" * (MAX_RESULT_BYTES - 12)
    assert reply(text).ByteSize() == MAX_RESULT_BYTES

    async def run(_):
        return text

    async with connected(ours(run)) as call:
        assert list(map(len, await asyncio.gather(call("a"), call("b")))) == [len(text)] * 2


async def test_a_result_that_is_too_large_fails_only_its_own_call():
    async def run(name):
        if name == "large":
            return "x" * rpc.MAX_MESSAGE_BYTES
        await gate.wait()
        return name

    gate = asyncio.Event()
    async with connected(ours(run)) as call:
        large, waiting = (asyncio.create_task(call(name)) for name in ("large", "waiting"))
        with pytest.raises(StatusError) as failure:
            await large
        gate.set()
        assert (failure.value.is_too_large, await waiting) == (True, "waiting")


async def test_no_call_is_blamed_when_another_server_sends_one_result_that_is_too_large():
    service = Theirs(edit=lambda answers: [Answer(response=bytes(rpc.MAX_MESSAGE_BYTES)), *answers[1:]])
    async with connected(service.served()) as call:
        failures = await asyncio.gather(call("a"), call("b"), return_exceptions=True)
    assert [(failure.code, failure.is_too_large) for failure in failures] == [("DATA_LOSS", False)] * 2


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda answers: answers[1:], "without an answer"),
        (lambda answers: [Answer(index=9), *answers[1:]], "without an answer"),
        (lambda answers: [Answer(), *answers[1:]], "without an answer"),
        (lambda answers: [Answer(response=b"\xff garbage"), *answers[1:]], "not a CallResponse"),
    ],
)
async def test_a_missing_or_garbled_answer_fails_its_call_and_the_check(edit, cause):
    async with connected(Theirs(edit=edit).served()) as call:
        first, second = await asyncio.gather(call("a"), call("b"), return_exceptions=True)
        findings = await Conformance(call.connection, 30, Task(id="t"), []).run()
    assert (first.code, second) == ("DATA_LOSS", "b")
    assert cause in first.details
    assert [finding.check for finding in findings if finding.outcome == "failed"] == ["CallMany answers each call"]


async def test_the_check_finds_answers_under_the_wrong_index():
    def swapped(answers):
        return [Answer(index=n, response=answer.response) for n, answer in enumerate(reversed(answers))]

    async with connected(Theirs(edit=swapped).served()) as call:
        findings = await Conformance(call.connection, 30, Task(id="t"), []).run()
    (failure,) = [finding.detail for finding in findings if finding.outcome == "failed"]
    assert "the index of another call" in failure


async def test_calls_go_one_by_one_where_call_many_turns_out_not_to_be_served():
    class BehindAProxy(Theirs):
        async def CallMany(self, request, context):
            self.sizes.append(len(request.calls))
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "no such route")

    service = BehindAProxy()
    async with connected(service.served()) as call:
        for _ in range(2):
            assert await asyncio.gather(call("a"), call("b")) == ["a", "b"]
        assert service.sizes == [2, 1, 1, 1, 1]
        findings = await Conformance(call.connection, 30, Task(id="t"), []).run()
    assert [finding.check for finding in findings if finding.outcome == "failed"] == ["CallMany answers each call"]


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"\xff garbage", "not a CallManyRequest"),
        (tool_pb2.CallManyRequest(calls=[b""] * 65).SerializeToString(), "at most 64 calls"),
    ],
)
async def test_a_bad_request_to_call_many_is_refused(payload, cause):
    async with ours(None) as address, rpc.open_channel(f"grpc://{address}") as channel:
        with pytest.raises(grpc.aio.AioRpcError, match=cause):
            await channel.unary_stream(f"/{SERVICE_NAME}/CallMany")(payload).read()
