import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from agent_rl_proto.records import Task
from agent_rl_tools.browser import sharing
from agent_rl_tools.browser.service import BrowserService
from agent_rl_tools.browser.settings import BrowserSettings
from agent_rl_tools.errors import ToolUnavailable

BOXES = Task(id="boxes", data={"miniwob": "click-checkboxes", "seed": 3})


class CountingService(BrowserService):
    opened = ()

    @asynccontextmanager
    async def _open_page(self, task, seed):
        async with super()._open_page(task, seed) as episode:
            self.opened += (episode,)
            yield episode


@asynccontextmanager
async def serving(**settings):
    service = CountingService(BrowserSettings(settle_s=0, max_settle_s=60, changes_only=True, **settings))
    async with service.serving():
        yield service
        assert not (await service.chromium.running()).contexts


async def play(service, task, clicks, seed=0):
    async with service.join(task, seed) as episode:
        seen = [await episode.begin()]
        seen += [await episode.act("click", {"element": element}) for element in clicks]
        return seen, await episode.score(None)


def solution(first):
    return [*first.text.rpartition("\nSelect ")[2].removesuffix(" and click Submit.").split(", "), "Submit"]


@pytest.mark.slow
@pytest.mark.parametrize("contexts", [2, 16])
async def test_shared_episodes_see_and_score_what_they_would_alone(chromium, contexts):
    async with serving() as alone:
        (first,), _ = await play(alone, BOXES, [])
        right = solution(first)
        plans = [right, [1, 1, *right], ["Absent", *right], right[:-1], [*right[:-1], right[0], "Submit", 1], right]
        expected = await asyncio.gather(*(play(alone, BOXES, plan) for plan in plans))
    assert [score for _, score in expected] == [1, 1, 1, 0, 0, 1]

    async with serving(deterministic=True, contexts=contexts) as shared:
        assert await asyncio.gather(*(play(shared, BOXES, plan) for plan in plans)) == expected


async def test_equal_episodes_open_one_page_and_a_refused_action_needs_no_other(chromium):
    async with serving(deterministic=True) as service, AsyncExitStack() as stack:
        episodes = [await stack.enter_async_context(service.join(BOXES, seed)) for seed in range(4)]
        await asyncio.gather(*(episode.begin() for episode in episodes))
        for number, episode in enumerate(episodes):
            assert (await episode.act("click", {"element": f"Absent {number}"})).is_error
        results = await asyncio.gather(*(episode.act("click", {"element": 1}) for episode in episodes))
        assert all("(checked" in result.text for result in results)
        assert len(service.opened) == 1


async def test_a_task_without_a_seed_shares_no_page_between_episode_seeds(chromium):
    task = Task(id="boxes", data={"miniwob": "click-checkboxes"})
    async with serving(deterministic=True) as service:
        one, other = await asyncio.gather(play(service, task, [], seed=1), play(service, task, [], seed=2))
    assert one != other


async def test_an_outage_is_not_shared_as_a_result(chromium):
    async with serving(deterministic=True) as service, service.join(BOXES, 0) as one, service.join(BOXES, 0) as other:
        await one.begin(), await other.begin()
        await (await service.chromium.running()).close()
        with pytest.raises(ToolUnavailable):
            await one.act("click", {"element": 1})
        assert "(checked" in (await other.act("click", {"element": 1})).text


async def test_a_crashed_page_ends_only_the_episode_that_used_it(chromium):
    async with serving(deterministic=True) as service, service.join(BOXES, 0) as one, service.join(BOXES, 0) as other:
        await one.begin(), await other.begin()
        page = service.opened[0].task_page.tabs.page
        async with page.expect_event("crash"):
            with pytest.raises(Exception, match=r"ERR_ABORTED|crash"):
                await page.goto("chrome://crash")
        assert (await one.act("click", {"element": 1})).text == "The page crashed."
        assert "(checked" in (await other.act("click", {"element": 1})).text


async def test_an_action_that_hangs_does_not_hold_up_another_episode(chromium, monkeypatch):
    monkeypatch.setattr(sharing, "_MAX_WAIT_S", 0.1)
    async with serving(deterministic=True) as service, service.join(BOXES, 0) as one, service.join(BOXES, 0) as other:
        await one.begin(), await other.begin()
        monkeypatch.setattr(service.opened[0], "act", lambda *_: asyncio.Event().wait())
        hanging = asyncio.create_task(one.act("click", {"element": 2}))
        await asyncio.sleep(0)
        assert "(checked" in (await other.act("click", {"element": 1})).text
        hanging.cancel()
        await asyncio.wait([hanging])
