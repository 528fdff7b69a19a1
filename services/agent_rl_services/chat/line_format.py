"""`search: query`, one call a line, for models too small to write JSON."""

import difflib
import json
import re
from typing import Any

from agent_rl_proto.records import ToolCall, ToolSpec
from agent_rl_services.chat.call_format import CallFormat, ParsedCall, ParsedTurn, read_object

_LABELLED_LINE = re.compile(r"\s*([^\W\d][\w.-]*)\s*:(?!//)(.*)")


class LineFormat(CallFormat):
    """A tool with one main argument takes the rest of the line. Any tool takes a JSON object."""

    def instructions(self) -> str:
        lines = [
            f"{_usage(tool)} - {' '.join(tool.description.split())}".removesuffix(" - ") for tool in self.tools.values()
        ]
        return "\n".join(["Reply with one of these lines:", *lines, "answer: <answer> - Give the final answer."])

    def write_call(self, call: ToolCall) -> str:
        arguments, main = json.loads(call.arguments), _main_argument(self.tools[call.name])
        value = arguments.get(main)
        if list(arguments) == [main] and isinstance(value, str) and len(value.splitlines()) == 1:
            return f"{call.name}: {value}"
        return f"{call.name}: {json.dumps(arguments, ensure_ascii=False)}"

    def write_result(self, text: str) -> str:
        return f"result: {text}"

    def write_answer(self, answer: str) -> str:
        return f"answer: {answer}"

    def _parse(self, text: str) -> ParsedTurn:
        lines = text.strip().split("\n")
        calls = [self._read_line(line, is_whole_turn=len(lines) == 1) for line in lines]
        free_lines = [line for line, call in zip(lines, calls, strict=True) if call is None]
        return ParsedTurn("\n".join(free_lines), [call for call in calls if call is not None])

    def _read_line(self, line: str, *, is_whole_turn: bool) -> ParsedCall | None:
        match = _LABELLED_LINE.fullmatch(line)
        if match is None:
            return None
        label, rest = match[1], match[2].strip()
        if tool := self.tools.get(label) or self.tools.get(label.lower()):
            arguments = _read_arguments(tool, rest)
            if arguments is None:
                return ParsedCall(tool.name, rest, f"That call could not be read. Write: {_usage(tool)}")
            return self._call(tool.name, arguments)
        # Prose has labels too ("Note: ..."), so an unknown one counts as a call only if it looks like one.
        is_near_miss = difflib.get_close_matches(label.lower(), self.tools, cutoff=0.8)
        if label.lower() != "answer" and (is_near_miss or (is_whole_turn and label.islower())):
            return self._unknown_tool(label, rest)
        return None


def _main_argument(tool: ToolSpec) -> str | None:
    names = tool.parameters.get("required") or list(tool.parameters.get("properties", {}))
    return names[0] if len(names) == 1 else None


def _usage(tool: ToolSpec) -> str:
    if main := _main_argument(tool):
        return f"{tool.name}: <{main}>"
    fields = ", ".join(f'"{name}": <{name}>' for name in tool.parameters.get("properties", {}))
    return f"{tool.name}: {{{fields}}}"


def _read_arguments(tool: ToolSpec, text: str) -> dict[str, Any] | None:
    main = _main_argument(tool)
    arguments, end = read_object(text)
    if arguments is not None and end == len(text) and (main is None or main in arguments):
        return arguments
    if not text:
        return None if tool.parameters.get("required") else {}
    if main is None:
        return None
    schema = tool.parameters.get("properties", {}).get(main, {})
    if "string" in json.dumps([option.get("type") for option in schema.get("anyOf", [schema])]):
        return {main: text}
    as_json, _ = read_object(f'{{"value": {text}}}')
    return {main: as_json["value"] if as_json else text}
