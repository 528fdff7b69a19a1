"""MiniWoB++ tasks: the `miniwob` package's pages, served on loopback."""

import functools
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from agent_rl_proto.records import Task
from agent_rl_tools.browser.chromium import Chromium
from agent_rl_tools.browser.packages import miniwob_folder, miniwob_page
from agent_rl_tools.browser.settings import BrowserSettings
from agent_rl_tools.browser.tabs import Tabs
from agent_rl_tools.browser.task_page import TaskPage

_SIZE = 160, 210
_START = """async seed => {
    Math.seedrandom(seed);
    core.EPISODE_MAX_TIME = 2 ** 31 - 1;  // A slow model must not fail on time.
    core.startEpisodeReal();
    window.__agentRl.isTask = true;  // Otherwise the agent could navigate to an easier page and solve that.
    clearInterval(core.CD_TIMER);
    core.startEpisode = () => {};  // Otherwise a click after the end would restart, and erase the result.
    for (const id of ["reward-display", "click-canvas"]) document.getElementById(id).style.display = "none";
    while (!WOB_TASK_READY) await new Promise(resolve => setTimeout(resolve, 20));
    const said = core.getUtterance();
    return said.utterance ?? said;
}"""
# Use the raw reward, because the page's other reward shrinks with the time taken.
_RESULT = "window.__agentRl?.isTask && WOB_DONE_GLOBAL ? WOB_RAW_REWARD_GLOBAL : null"


def page_and_seed(task: Task, seed: int) -> tuple[str, str]:
    """Return the name of a task's page and the seed that generates it, which is the task's own if it has one."""
    own_seed = task.data.get("seed")
    return miniwob_page(task.data["miniwob"]), str(seed if own_seed in (None, "") else own_seed)


class MiniWob:
    """Opens MiniWoB++ tasks, and serves their pages."""

    def __init__(self, chromium: Chromium, settings: BrowserSettings) -> None:
        self._chromium, self._settings = chromium, settings
        self._server: ThreadingHTTPServer | None = None

    @asynccontextmanager
    async def open_task(self, task: Task, seed: int) -> AsyncIterator[TaskPage]:
        (name, page_seed), origin = page_and_seed(task, seed), self._origin()
        async with self._chromium.context([origin], _SIZE) as context:
            tabs = await Tabs.open(context, [origin], self._settings)
            await tabs.page.goto(f"{origin}/miniwob/{name}.html")
            instruction = await tabs.page.evaluate(_START, page_seed)
            await tabs.settle()
            yield _MiniWobPage(tabs, instruction, self._settings)

    def close(self) -> None:
        if self._server is not None:
            self._server.shutdown()
            self._server.server_close()

    def _origin(self) -> str:
        if self._server is None:
            self._server = _Server(("127.0.0.1", 0), functools.partial(_Files, directory=miniwob_folder()))
            threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()
        return f"http://127.0.0.1:{self._server.server_port}"


class _MiniWobPage(TaskPage):
    skip = "#query"

    def __init__(self, tabs: Tabs, instruction: str, settings: BrowserSettings) -> None:
        self.tabs, self.instruction = tabs, instruction
        self._is_raw = settings.miniwob_reward == "raw"
        self._reward: float | None = None

    async def is_over(self) -> bool:
        if self._reward is None and not self.tabs.is_gone:
            self._reward = await self.tabs.page.evaluate(_RESULT)
        return self._reward is not None

    async def score(self, answer: str | None) -> float:
        await self.is_over()
        reward = -1.0 if self._reward is None else self._reward  # The page also gives -1 for running out of time.
        return reward if self._is_raw else float(reward >= 1)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_: object) -> None:
        """Ignore errors, since a context that closes drops its connections."""


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *_: object) -> None:
        """Log nothing, since every page would write several lines."""
