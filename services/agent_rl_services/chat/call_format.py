"""What every call format does: describe the tools, write calls and results, and read an agent's turn."""

import difflib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from agent_rl_proto.records import Message, ToolCall, ToolSpec
from agent_rl_proto.text import clean_text
from agent_rl_services.chat import reasoning
from agent_rl_services.chat.confidence import without_confidence

_TAGGED_ANSWER = re.compile(r".*<answer>(.*?)</answer>", re.DOTALL | re.IGNORECASE)
_LABELLED_ANSWER = re.compile(r".*\banswer:(.*)", re.DOTALL | re.IGNORECASE)
_ONLY_AN_ANSWER = re.compile(r"<answer>(.*)</answer>|answer:(.*)", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class ParsedCall:
    name: str
    arguments: str
    problem: str | None = None
    """What the agent gets in place of a result, if the call cannot run."""


@dataclass(frozen=True)
class ParsedTurn:
    free_text: str
    calls: list[ParsedCall]


class CallFormat(ABC):
    answering = "When you are done, put your final answer inside <answer></answer>."
    """The instruction that follows the description of the tools."""
    template_tools: list[dict[str, Any]] | None = None
    """Set if the chat template is to list the tools and write their results."""
    markup = ""
    """Special tokens that are spelled here are part of a call, and not data."""
    end_of_calls: int | None = None
    """The token that ends a turn with calls, where the template has its own."""

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self.tools = {tool.name: tool for tool in tools}

    @property
    def stops(self) -> list[str]:
        """Strings that end a turn."""
        return []

    def parse(self, text: str) -> ParsedTurn:
        """A turn's calls, well-formed or not. Calls that the agent only mentions while reasoning do not count."""
        thought, end, visible = text.rpartition(reasoning.CLOSE)
        turn = self._parse(visible) if self.tools else ParsedTurn(visible, [])
        return ParsedTurn((thought + end + turn.free_text).strip() if turn.calls else text, turn.calls)

    def has_answer(self, text: str) -> bool:
        """Whether the turn marks an answer as this format asks."""
        return bool(_TAGGED_ANSWER.match(reasoning.visible(text)))

    def write_turn(self, message: Message) -> str:
        """An assistant message as the agent would write it. A call that cannot run reads back as one that cannot."""
        return "\n".join(filter(None, [message.content, *map(self.write_call, message.tool_calls)]))

    def write_answer(self, answer: str) -> str:
        return f"<answer>{answer}</answer>"

    @abstractmethod
    def describe_tools(self) -> str: ...

    @abstractmethod
    def write_call(self, call: ToolCall) -> str: ...

    @abstractmethod
    def write_result(self, text: str) -> str: ...

    @abstractmethod
    def _parse(self, text: str) -> ParsedTurn: ...

    def _summaries(self, usage: Callable[[ToolSpec], str]) -> list[str]:
        lines = [f"{usage(tool)} - {' '.join(tool.description.split())}" for tool in self.tools.values()]
        return [line.removesuffix(" - ") for line in lines]

    def _looks_like_call(self, name: str, arguments: str) -> bool:
        return arguments.startswith("{") or bool(difflib.get_close_matches(name.lower(), self.tools, cutoff=0.8))

    def _call(self, name: str, arguments: dict[str, Any]) -> ParsedCall:
        name, text = clean_text(name), clean_text(json.dumps(arguments, ensure_ascii=False))
        return ParsedCall(name, text) if name in self.tools else self._unknown_tool(name, text)

    def _unknown_tool(self, name: str, arguments: str) -> ParsedCall:
        problem = f"Error: There is no tool '{name}'. The tools are: {', '.join(self.tools)}."
        return ParsedCall(name, arguments, problem)

    def _unreadable(self, name: str, arguments: str, shape: str) -> ParsedCall:
        problem = f"Error: That call could not be read. Write: {shape}"
        return ParsedCall(clean_text(name), clean_text(arguments), problem)


def marked_answer(text: str) -> str | None:
    """What stands in the last `<answer>` tags or after the last `answer:`."""
    visible = without_confidence(reasoning.visible(text))
    marked = _TAGGED_ANSWER.match(visible) or _LABELLED_ANSWER.match(visible)
    return marked[1].strip() if marked else None


def final_answer(text: str) -> str:
    """The marked answer or, failing that, the whole turn. A stated confidence is no part of it."""
    marked = marked_answer(text)
    return without_confidence(reasoning.visible(text)).strip() if marked is None else marked


def spoken(text: str) -> str:
    """What a user hears of a turn: no reasoning, and no answer marks round the whole."""
    visible = reasoning.visible(text).partition(reasoning.OPEN)[0].strip()
    marked = _ONLY_AN_ANSWER.fullmatch(visible)
    return (marked[1] or marked[2] or "").strip() if marked else visible


def before_stop(text: str, stops: Sequence[str]) -> str:
    """The text up to its first stop string. A closing tag is kept, since it belongs to what it closes."""
    found = [(text.index(stop), stop) for stop in stops if stop in text]
    start, stop = min(found, default=(len(text), ""))
    return text[:start] + (stop if stop.startswith("</") else "")


def arguments_of(text: str) -> dict[str, Any] | None:
    """A call's arguments, or None if they are not one JSON object. Chat servers send "" for no arguments."""
    text = text.strip() or "{}"
    arguments, end = read_object(text)
    return arguments if end == len(text) else None


def read_object(text: str) -> tuple[dict[str, Any] | None, int]:
    """The JSON object that `text` starts with and where it ends, or (None, 0)."""
    if not text.startswith("{"):
        return None, 0
    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(text)
        json.dumps(value, allow_nan=False)  # Python reads NaN and Infinity, which are not JSON.
    except (ValueError, RecursionError):
        return None, 0
    return value, end
