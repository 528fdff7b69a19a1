"""Lets the concurrent episodes of one deterministic task share pages and results.

Opening a page costs far more than an action, and the episodes of a group often take the same actions. So an episode
is only its history of actions. The result of an action is computed once for each history, on a page that is already
on the way there, or else on a new one.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from agent_rl_tools.browser.episode import BrowserEpisode
from agent_rl_tools.results import ToolResult

OpenPage = Callable[[], AbstractAsyncContextManager[BrowserEpisode]]
_History = tuple[str, ...]
"""The calls that have changed the page so far, each as the JSON of its action and arguments."""


@dataclass(frozen=True)
class _Outcome:
    history: _History
    result: ToolResult
    score: Any
    """The score of an episode that ends here."""


@dataclass
class _Page:
    episode: BrowserEpisode
    stack: AsyncExitStack
    history: _History = ()


@dataclass
class _State:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    outcomes: dict[str | None, _Outcome] = field(default_factory=dict)
    """The outcome of each call that was made in this state. The first observation is under None."""


class SharedTask:
    """The pages and results of one task, whose score must depend on the page alone.

    It keeps no more pages than it has episodes, so it needs no more browser contexts than they would.
    """

    def __init__(self, open_page: OpenPage) -> None:
        self._open_page = open_page
        self._states: defaultdict[_History, _State] = defaultdict(_State)
        self._idle: list[_Page] = []
        self._busy = 0
        self._episodes = 0

    @asynccontextmanager
    async def join(self) -> AsyncIterator["SharedEpisode"]:
        self._episodes += 1
        try:
            yield SharedEpisode(self)
        finally:
            self._episodes -= 1
            await self._close_surplus()

    async def outcome(self, last: _Outcome | None, call: str | None) -> _Outcome:
        """Return the outcome of the call that follows `last`, or with neither the first observation."""
        history = last.history if last else ()
        state = self._states[history]
        async with state.lock:
            if call not in state.outcomes:
                state.outcomes[call] = await self._compute(history, call, last.result.state_key if last else None)
            return state.outcomes[call]

    async def _compute(self, history: _History, call: str | None, state_key: str | None) -> _Outcome:
        on_the_way = [page for page in self._idle if page.history == history[: len(page.history)]]
        page = max(on_the_way, key=lambda page: len(page.history), default=None)
        if page:
            self._idle.remove(page)
        self._busy += 1
        try:
            async with AsyncExitStack() as stack:  # A page on which anything fails is closed.
                if page is None:
                    await self._close_surplus()
                    page = _Page(await stack.enter_async_context(self._open_page()), stack)
                    if call:
                        await page.episode.begin()
                else:
                    await stack.enter_async_context(page.stack)
                for missing in history[len(page.history) :]:
                    await page.episode.act(*json.loads(missing))
                result = await (page.episode.act(*json.loads(call)) if call else page.episode.begin())
                was_refused = result.is_error and not result.done and result.state_key == state_key
                outcome = _Outcome(
                    (*history, call) if call and not was_refused else history, result, await page.episode.score(None)
                )
                if not result.done:
                    self._idle.append(_Page(page.episode, stack.pop_all(), outcome.history))
        finally:
            self._busy -= 1
        return outcome

    async def _close_surplus(self) -> None:
        while self._idle and len(self._idle) + self._busy > self._episodes:
            await self._idle.pop(0).stack.aclose()


class SharedEpisode:
    """One episode of a shared task. It has the methods of a `BrowserEpisode`."""

    _last: _Outcome

    def __init__(self, task: SharedTask) -> None:
        self._task = task

    async def begin(self) -> ToolResult:
        self._last = await self._task.outcome(None, None)
        return self._last.result

    async def act(self, action: str, arguments: dict[str, Any]) -> ToolResult:
        if not self._last.result.done:
            self._last = await self._task.outcome(self._last, json.dumps([action, arguments], sort_keys=True))
        return self._last.result

    async def score(self, final_text: str | None) -> Any:
        return self._last.score
