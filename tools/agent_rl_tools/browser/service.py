"""Serves the browser as an `Environment`, whose tools are the actions that the recipe enables."""

import asyncio
import functools
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing, contextmanager
from typing import Any
from weakref import WeakValueDictionary

from agent_rl_proto.errors import UserError, describe
from agent_rl_proto.records import Ending, Task
from agent_rl_tools.browser.actions import Actions
from agent_rl_tools.browser.chromium import Chromium
from agent_rl_tools.browser.episode import BrowserEpisode
from agent_rl_tools.browser.hooks import Hooks
from agent_rl_tools.browser.masking import Secrets
from agent_rl_tools.browser.miniwob import MiniWob, page_and_seed
from agent_rl_tools.browser.settings import BrowserSettings
from agent_rl_tools.browser.sharing import SharedEpisode, SharedTask
from agent_rl_tools.browser.site import Site
from agent_rl_tools.decorator import tool
from agent_rl_tools.environment import Environment
from agent_rl_tools.errors import ScoreFailed, ToolUnavailable
from agent_rl_tools.results import ToolResult


class BrowserService:
    """The browser state that all episodes share. Creating one raises UserError if the settings cannot work."""

    def __init__(self, settings: BrowserSettings, *, headed: bool = False) -> None:
        self.settings, self.secrets = settings, Secrets(settings.secrets)
        try:
            hooks = Hooks(settings.site)
        except UserError as error:
            raise UserError(self.secrets.mask(str(error))) from None
        self.chromium = Chromium(settings, headed=headed)
        self._site = Site(self.chromium, settings, hooks, self.secrets)
        self._miniwob = MiniWob(self.chromium, settings)
        self._slots = asyncio.Semaphore(settings.slots)
        self.shares_pages = settings.deterministic
        self._shared: WeakValueDictionary[tuple[str, str], SharedTask] = WeakValueDictionary()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[list[type[Environment]]]:
        async with aclosing(self.chromium):
            await self.chromium.running()
            tools: dict[str, Any] = {
                name: _as_tool(name, self.settings.deterministic) for name in self.settings.enabled_actions
            }
            with closing(self._miniwob):
                yield [type("Browser", (_Browser,), {"service": self, **tools})]

    @asynccontextmanager
    async def open_episode(self, task: Task, seed: int) -> AsyncIterator[BrowserEpisode]:
        async with self._slots, self._open_page(task, seed) as episode:
            yield episode

    @asynccontextmanager
    async def join(self, task: Task, seed: int) -> AsyncIterator[BrowserEpisode | SharedEpisode]:
        """Open an agent's episode. A site's episodes never share pages, since its server has to see each action."""
        if self.shares_pages and task.data.get("miniwob"):
            new = SharedTask(functools.partial(self._open_page, task, seed))
            async with self._slots, self._shared.setdefault(page_and_seed(task, seed), new).join() as shared:
                yield shared
        else:
            async with self.open_episode(task, seed) as episode:
                yield episode

    @asynccontextmanager
    async def _open_page(self, task: Task, seed: int) -> AsyncIterator[BrowserEpisode]:
        source = self._miniwob if task.data.get("miniwob") else self._site
        async with source.open_task(task, seed) as task_page:
            yield BrowserEpisode(task_page, self.settings, self.secrets)

    @contextmanager
    def translated_errors(self) -> Iterator[None]:
        """Convert exceptions to ToolUnavailable or ScoreFailed, with secrets masked.

        The agent's own errors have already become results. Playwright's messages repeat what was typed.
        """
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, ToolUnavailable | ScoreFailed | UserError) else describe(error)
            kind = ScoreFailed if isinstance(error, ScoreFailed) else ToolUnavailable
            raise kind(self.secrets.mask(cause).partition("\nCall log:")[0]) from None


class _Browser(Environment):
    service: BrowserService
    _episode: BrowserEpisode | SharedEpisode

    def __init__(self) -> None:
        self._stack = AsyncExitStack()

    async def open(self, task: Task, seed: int) -> ToolResult:
        with self.service.translated_errors():
            browser = await self.service.chromium.running()
            try:
                return await self._begin(task, seed)
            except Exception:
                if browser.is_connected():
                    raise
            # The agent has seen nothing yet, so a browser that died meanwhile need not cost the episode.
            await self._stack.aclose()
            return await self._begin(task, seed)

    async def act(self, action: str, arguments: dict[str, Any]) -> ToolResult:
        with self.service.translated_errors():
            return await self._episode.act(action, arguments)

    async def score(self, ending: Ending, final_text: str | None) -> Any:
        with self.service.translated_errors():
            return await self._episode.score(final_text)

    async def close(self) -> None:
        with self.service.translated_errors():
            await self._stack.aclose()

    async def _begin(self, task: Task, seed: int) -> ToolResult:
        self._episode = await self._stack.enter_async_context(self.service.join(task, seed))
        return await self._episode.begin()


def _as_tool(action: str, deterministic: bool) -> Any:
    @tool(deterministic=deterministic)
    @functools.wraps(getattr(Actions, action))
    async def method(self: _Browser, **arguments: Any) -> ToolResult:
        return await self.act(action, arguments)

    return method
