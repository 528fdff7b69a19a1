"""Runs a `@tool` function, and tells the agent's errors from failures."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import docstring_parser
from pydantic_core import to_jsonable_python

from agent_rl_proto.errors import UserError, describe
from agent_rl_proto.records import ToolSpec
from agent_rl_proto.text import clean_text
from agent_rl_tools.arguments import Arguments, InvalidArguments
from agent_rl_tools.decorator import options_of
from agent_rl_tools.errors import ToolUnavailable
from agent_rl_tools.results import ToolResult
from agent_rl_tools.threads import in_own_thread

MAX_ERROR_CHARACTERS = 500


class FunctionTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        options = options_of(function)
        if options is None:
            raise UserError(f"{function!r} is not marked with @tool.")
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        descriptions = {param.arg_name: _one_line(param.description) for param in docstring.params if param.description}
        try:
            self._arguments = Arguments(function)
            parameters = self._arguments.schema(descriptions)
        except Exception as error:
            # Annotations are the user's code, and can raise anything. Pydantic follows the cause with advice.
            cause = describe(error).partition("\n")[0]
            raise UserError(f"The signature of the tool '{options.name}' gives no schema: {cause}") from error
        self._function = function
        self.spec = ToolSpec(
            name=options.name,
            description=_one_line(docstring.description or ""),
            parameters=parameters,
            safe_to_retry=options.safe_to_retry,
            deterministic=options.deterministic,
        )

    async def run(self, arguments_json: str) -> ToolResult:
        """The result, or the error that the agent caused. Raises ToolUnavailable if infrastructure broke."""
        try:
            value = await self._invoke(self._arguments.parse(arguments_json))
        except InvalidArguments as error:
            return ToolResult(_brief(str(error)), is_error=True)
        except (ToolUnavailable, ConnectionError, TimeoutError) as error:
            raise ToolUnavailable(_brief(describe(error))) from error
        except (Exception, SystemExit) as error:
            return ToolResult(_brief(describe(error)), is_error=True)
        return ToolResult(clean_text(value if isinstance(value, str) else _as_json(value)))

    async def _invoke(self, arguments: dict[str, Any]) -> object:
        call = functools.partial(self._function, **arguments)
        value = call() if inspect.iscoroutinefunction(self._function) else await in_own_thread(call)
        # A plain wrapper around an async function also returns an awaitable.
        return await value if inspect.isawaitable(value) else value


def _as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=_jsonable)
    except (TypeError, ValueError, RecursionError) as error:
        raise ToolUnavailable(_brief(f"its result cannot be written as JSON ({error})")) from error


def _jsonable(value: Any) -> Any:
    """Arrays and their scalars have `tolist`; pydantic knows dataclasses, models, dates, sets and the like."""
    return value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value)


def _one_line(text: str) -> str:
    return clean_text(" ".join(text.split()))


def _brief(message: str) -> str:
    return clean_text(message if len(message) <= MAX_ERROR_CHARACTERS else f"{message[:MAX_ERROR_CHARACTERS]}...")
