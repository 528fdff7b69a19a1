"""Turns what a person does in the browser's window into the calls that an agent would have made."""

import asyncio
import json
import logging
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from playwright.async_api import Error, Frame

from agent_rl_proto.records import Task, ToolCall
from agent_rl_tools.browser.actions import to_window_point
from agent_rl_tools.browser.episode import BrowserEpisode
from agent_rl_tools.browser.service import BrowserService
from agent_rl_tools.browser.settings import BrowserSettings
from agent_rl_tools.browser.view import ActionError

logger = logging.getLogger(__name__)

_SCRIPT = Path(__file__).with_name("recording.js").read_text().rstrip(";\n")


class Recorder(BrowserService):
    """A browser service that records a person's actions, one episode at a time."""

    def __init__(self, settings: BrowserSettings, *, headed: bool = True) -> None:
        super().__init__(settings, headed=headed)
        self.shares_pages = False  # A person acts in the episode's own window.
        self.recorded: RecordedEpisode | None = None

    @asynccontextmanager
    async def open_episode(self, task: Task, seed: int) -> AsyncIterator[BrowserEpisode]:
        async with super().open_episode(task, seed) as plain:
            self.recorded = RecordedEpisode(plain.task_page, self.settings, self.secrets)
            await self.recorded.start_recording()
            yield self.recorded


class RecordedEpisode(BrowserEpisode):
    """A browser episode that queues a person's actions and converts them to tool calls."""

    async def start_recording(self) -> None:
        self._events: deque[tuple[Frame, dict[str, Any]]] = deque()
        self._is_done_already = False
        self.has_events = asyncio.Event()
        """An event that is set when `next_call` may have a call to return."""
        enabled_actions, context = self._settings.enabled_actions, self.task_page.tabs.context
        keys = ["Enter", "Escape", *["Tab"] * ("type" not in enabled_actions)] if "press" in enabled_actions else []
        script = f"({_SCRIPT})({json.dumps({'keys': keys, 'fills': 'type' in enabled_actions})})"
        await context.expose_binding("__agentRlReport", self._on_report)
        await context.add_init_script(script)
        await self._run_in_frames(script)
        context.on("close", lambda _: self.has_events.set())
        self.task_page.tabs.page.on("close", lambda _: self.has_events.set())

    async def flush(self) -> None:
        """Treat what has been typed so far as finished."""
        await self._run_in_frames("window.__agentRl?.flush?.()")

    async def next_call(self) -> ToolCall | None:
        """Return the oldest queued action as a call, in terms of what the agent was last shown, or None."""
        self.has_events.clear()
        self.task_page.tabs.check()
        while self._events:
            try:
                name, arguments = await self._as_call(*self._events.popleft())
                if name not in self._settings.enabled_actions:
                    raise ActionError(f"tools.browser.actions has no '{name}'.")
            except (ActionError, Error) as error:
                logger.warning("That was not recorded. %s", self._secrets.mask(str(error)))
                continue
            return ToolCall(name=name, arguments=json.dumps(arguments, ensure_ascii=False))
        self._is_done_already = False
        return None

    async def _as_call(self, frame: Frame, event: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        enabled_actions, kind = self._settings.enabled_actions, event["kind"]
        self._is_done_already = kind in ("type", "select")
        if kind in ("press", "scroll"):
            return kind, {name: event[name] for name in ("key", "direction") if name in event}
        if kind == "type" and "type" not in enabled_actions:
            if event["before"] is not None and event["text"].startswith(event["before"]):
                return "write", {"text": self._secrets.mask(event["text"].removeprefix(event["before"]))}
            self._events.appendleft((frame, event | {"before": ""}))
            return "press", {"key": "ControlOrMeta+a"}
        index = await frame.evaluate("target => window.__agentRl.indexOf(target)", event["target"])
        control = next((found for found in self.view.controls if (found.frame, found.index) == (frame, index)), None)
        if kind == "click" and "click_at" in enabled_actions and not (control and "click" in enabled_actions):
            x, y = await to_window_point(frame, event["x"], event["y"])
            return "click_at", {"x": round(x), "y": round(y)}
        if control is None:
            raise ActionError("The agent was shown no element there.")
        element = {"element": self.view.reference(control)}
        if kind == "type":
            return kind, element | {"text": self._secrets.mask(event["text"])}
        return kind, element | ({"option": control.options[event["option"]]} if kind == "select" else {})

    async def _perform(self, action: str, arguments: dict[str, Any]) -> None:
        if self._is_done_already:
            self._is_done_already = False
            return
        await self._run_in_frames("window.__agentRl.isToolActing = true")
        try:
            await super()._perform(action, arguments)
        finally:
            await self._run_in_frames("window.__agentRl.isToolActing = false")

    async def _run_in_frames(self, script: str) -> None:
        """Run a script in every frame. Errors are ignored, since a frame that navigates meanwhile is reset anyway."""
        frames = [frame for page in self.task_page.tabs.context.pages for frame in page.frames if frame.url]
        await asyncio.gather(*(frame.evaluate(script) for frame in frames), return_exceptions=True)

    def _on_report(self, source: dict[str, Any], event: dict[str, Any]) -> None:
        self._events.append((source["frame"], event))
        self.has_events.set()
