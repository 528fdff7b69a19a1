"""Lets the concurrent episodes of one deterministic task share pages and results.

Opening a page costs far more than an action, and the episodes of a group often take the same actions. So an episode
is only its history of actions. The result of an action is computed once for each history, on a page that is already
on the way there, or else on a new one.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from agent_rl_tools.browser.episode import BrowserEpisode
from agent_rl_tools.errors import ScoreFailed, ToolUnavailable
from agent_rl_tools.results import ToolResult

_MAX_WAIT_S = 15

OpenPage = Callable[[], AbstractAsyncContextManager[BrowserEpisode]]
_History = tuple[str, ...]
"""The calls that have changed the page so far, each as the JSON of its action and arguments."""


@dataclass(frozen=True)
class _Outcome:
    history: _History
    result: ToolResult
    score: Any
    """The score of an episode that ends here, or the ScoreFailed that scoring it raised."""


@dataclass
class _Page:
    episode: BrowserEpisode
    stack: AsyncExitStack
    history: _History


@dataclass
class _State:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Calls take turns, so that those which the page refuses can all use one page."""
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
        state = self._states[last.history if last else ()]
        if call not in state.outcomes:
            async with _held_if_free_soon(state.lock):
                if call not in state.outcomes:
                    outcome = await self._compute(last, call)
                    if _is_fault(outcome.result):
                        return outcome
                    state.outcomes[call] = outcome
        return state.outcomes[call]

    async def _compute(self, last: _Outcome | None, call: str | None) -> _Outcome:
        history = last.history if last else ()
        self._busy += 1
        try:
            async with AsyncExitStack() as stack:  # This closes the page, unless it is kept below.
                episode = await self._page_at(history, stack, is_first=call is None)
                result = await (episode.act(*json.loads(call)) if call else episode.begin())
                was_refused = last and result.is_error and result.state_key == last.result.state_key is not None
                history = (*history, call) if call and not was_refused else history
                try:
                    score = await episode.score(None)
                except ScoreFailed as error:
                    score = error
                if not (result.done or _is_fault(result)):
                    self._idle.append(_Page(episode, stack.pop_all(), history))
        finally:
            self._busy -= 1
        return _Outcome(history, result, score)

    async def _page_at(self, history: _History, stack: AsyncExitStack, *, is_first: bool) -> BrowserEpisode:
        """Take the idle page that is furthest along this history, or open one, and repeat the calls that it lacks."""
        on_the_way = [page for page in self._idle if page.history == history[: len(page.history)]]
        if page := max(on_the_way, key=lambda page: len(page.history), default=None):
            self._idle.remove(page)
            await stack.enter_async_context(page.stack)
            episode, done = page.episode, len(page.history)
        else:
            await self._close_surplus()
            episode, done = await stack.enter_async_context(self._open_page()), 0
            if not is_first:
                await episode.begin()
        for call in history[done:]:
            if (await episode.act(*json.loads(call))).state_key is None:
                raise ToolUnavailable("the page ended or crashed while the episode's earlier actions were repeated")
        return episode

    async def _close_surplus(self) -> None:
        while self._idle and len(self._idle) + self._busy > self._episodes:
            await self._idle.pop(0).stack.aclose()


def _is_fault(result: ToolResult) -> bool:
    """Return whether the page crashed or could not be read, which need not happen to the next episode."""
    return result.is_error and result.state_key is None


@asynccontextmanager
async def _held_if_free_soon(lock: asyncio.Lock) -> AsyncIterator[None]:
    """Hold a lock, or go on without it if that takes long, so that a call never times out because of another's."""
    async with AsyncExitStack() as stack:
        with suppress(TimeoutError):
            async with asyncio.timeout(_MAX_WAIT_S):
                await stack.enter_async_context(lock)
        yield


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
        if isinstance(self._last.score, ScoreFailed):
            raise self._last.score
        return self._last.score
