"""Captures what is on a page at one moment, as numbered lines and as a screenshot."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from playwright.async_api import ElementHandle, Frame, Page

from agent_rl_tools.browser.masking import Secrets
from agent_rl_tools.results import Image

_MAX_CHARACTERS = 300
_MAX_OPTIONS = 30
_MAX_HINTS = 10
_WAYS_TO_NAME = {"name": "{name}", "role and name": "{role} {name}", "role": "{role}"}
"""The parts of a control's line that an agent may use in place of its number, in order of precedence."""


class ActionError(Exception):
    """The agent asked for an action that cannot be done. The message is written for the agent."""


@dataclass(frozen=True, kw_only=True)
class Control:
    """An element that can be acted on. Its texts are masked."""

    frame: Frame
    index: int
    """The element's index in the list that its frame keeps."""
    role: str
    name: str
    value: str
    options: list[str]
    states: list[str]
    takes_text: bool
    holds_secret: bool

    async def handle(self) -> ElementHandle:
        return await _listed(self.frame, self.index)

    def line(self, number: int) -> str:
        value = "*" * min(len(self.value), 8) if self.role == "password" else _truncate(self.value)
        options = [*map(_truncate, self.options[:_MAX_OPTIONS]), *["..."] * (len(self.options) > _MAX_OPTIONS)]
        parts = [
            f"[{number}] {self.role}",
            _truncate(self.name),
            value and f"= {json.dumps(value, ensure_ascii=False)}",
            " | ".join(options) and f"of {' | '.join(options)}",
            ", ".join(self.states) and f"({', '.join(self.states)})",
        ]
        return " ".join(filter(None, parts))


@dataclass
class View:
    """A snapshot of a page's visible text and controls."""

    lines: list[str] = field(default_factory=list)
    controls: list[Control] = field(default_factory=list)
    hidden_state: list[object] = field(default_factory=list)
    """The state that the lines do not show, such as scroll positions and untruncated values."""

    @classmethod
    async def of(cls, page: Page, secrets: Secrets, *, skip: str, shows_focus: bool) -> Self:
        view = cls()
        await view._read(page.main_frame, secrets, skip, shows_focus)
        return view

    def find(self, element: int | str) -> Control:
        """Find a control by its number, or by a name or role that only one control has."""
        wanted = str(element).strip()
        numbers = {str(number): control for number, control in enumerate(self.controls, 1)}
        if control := numbers.get(wanted.removeprefix("[").removesuffix("]")):
            return control
        for kind, pattern in _WAYS_TO_NAME.items():
            named = [n for n, one in numbers.items() if wanted and pattern.format(**vars(one)) == wanted]
            if len(named) > 1:
                raise ActionError(f"Several elements have that {kind}. Use {' or '.join(named)}.")
            if named:
                return numbers[named[0]]
        # A menu item or a file is often missing only because what holds it is closed.
        closed = [self.reference(one) for one in self.controls if one.name and "collapsed" in one.states]
        hint = f" It may be inside {' or '.join(closed)}." if 0 < len(closed) <= _MAX_HINTS else ""
        raise ActionError(f"There is no such element.{hint}")

    def reference(self, control: Control) -> str:
        """Return the argument that makes `find` return this control: its name if that is unambiguous, or its number."""
        is_unique = [other.name for other in self.controls].count(control.name) == 1
        is_plain = 0 < len(control.name) <= _MAX_CHARACTERS and not control.name.strip("[]").isdigit()
        return control.name if is_unique and is_plain else str(self.controls.index(control) + 1)

    async def screenshot(self, page: Page, secrets: Secrets) -> Image:
        for control in self.controls:
            if control.holds_secret:
                await (await control.handle()).evaluate("field => field.style.webkitTextSecurity = 'disc'")
        masks = [frame.get_by_text(value) for frame in page.frames for value in secrets.values]
        return Image("image/png", await page.screenshot(mask=masks))

    async def _read(self, frame: Frame, secrets: Secrets, skip: str, shows_focus: bool) -> None:
        # Transfer one JSON string, since Playwright is slow to serialize nested values.
        found = json.loads(await frame.evaluate("skip => JSON.stringify(window.__agentRl?.list(skip) ?? {})", skip))
        self.hidden_state.append(found.get("scrolls"))
        self.lines += ["(more above)"] * found.get("above", False)
        for item in found.get("items", ()):
            if isinstance(item, str):
                self.lines.append(secrets.mask(item))
            elif "frame" not in item:
                self._add(frame, item, secrets, shows_focus)
            elif (inner := await (await _listed(frame, item["frame"])).content_frame()) and _has_page(inner):
                await self._read(inner, secrets, skip, shows_focus)
        self.lines += ["(more below)"] * found.get("below", False)

    def _add(self, frame: Frame, item: dict[str, Any], secrets: Secrets, shows_focus: bool) -> None:
        name, value = secrets.mask(item["name"]), secrets.mask(item["value"])
        shown: dict[str, Any] = {
            "name": name,
            "value": value,
            "options": list(map(secrets.mask, item["options"])),
            "states": [state for state in item["states"] if shows_focus or state != "focused"],
        }
        control = Control(frame=frame, holds_secret=(name, value) != (item["name"], item["value"]), **item | shown)
        self.controls.append(control)
        self.lines.append(control.line(len(self.controls)))
        self.hidden_state.append(value)


async def _listed(frame: Frame, index: int) -> ElementHandle:
    element = (await frame.evaluate_handle("index => window.__agentRl.listed?.[index]", index)).as_element()
    if element is None:
        raise ActionError("That element is no longer on the page.")
    return element


def _has_page(frame: Frame) -> bool:
    """Return whether a frame has a document. A blocked one has none, and a script sent to it would wait forever."""
    return bool(frame.url) and not frame.url.startswith("chrome-error:")


def _truncate(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}..."
