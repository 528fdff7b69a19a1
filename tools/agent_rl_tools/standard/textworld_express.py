"""TextWorldExpress's games, on one Java process.

That process holds one game at a time and needs hundreds of megabytes, but a game is deterministic and a step is fast.
So an episode is only its list of actions, which are replayed if another episode has used the process in between.
"""

import functools
import hashlib
import itertools
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from py4j.protocol import Py4JError, Py4JJavaError
from textworld_express import TextWorldExpressEnv

from agent_rl_proto.errors import UserError
from agent_rl_proto.records import Ending, Task
from agent_rl_tools.decorator import tool
from agent_rl_tools.environment import Environment
from agent_rl_tools.errors import ToolUnavailable
from agent_rl_tools.results import ToolResult
from agent_rl_tools.standard.catalog import PACKAGES
from agent_rl_tools.standard.game import Setup, compact, final_rewards, first_command, with_actions

_FOLDS = ("train", "dev", "test")
_SHOWN_AT_THE_START = ("task", "look around")
"""Commands that open a gold path, and would only repeat the first observation."""
_IN_USE = threading.Lock()


class _Engine(TextWorldExpressEnv):  # type: ignore[misc]
    def __del__(self) -> None:
        """Do nothing, where the package would print tracebacks. Java exits by itself when this process does."""


@functools.cache
def _start_engine() -> Any:
    return _Engine(envStepLimit=sys.maxsize)


class TextWorldExpress(Environment):
    """One TextWorldExpress game. It opens with the task's description and the first view."""

    _playing: ClassVar[object] = None
    """The episode whose game the engine holds."""

    def open(self, task: Task, seed: int) -> ToolResult:
        self._setup = Setup(task, "textworld_express")
        self._reward = self._setup.choose("reward", "package", "win")
        self._shows_actions = self._setup.choose("actions", False, True)
        self._actions: list[str] = []
        with self._engine() as engine:
            self._info = engine.runHistory[-1]
        return self._result(f"{self._info['taskDescription']}\n{self._info['observation']}")

    @tool(takes_text=True, deterministic=True)
    def act(self, text: str) -> ToolResult:
        """Send one command to the game, which understands only its own exact spelling."""
        command = first_command(text)
        command = next((valid for valid in self.valid_commands if valid.lower() == command), command)
        with self._engine() as engine:
            observation, reward, done, self._info = engine.step(command)
        self._actions.append(command)
        return self._result(observation, reward if self._reward == "package" else None, done=done)

    def score(self, ending: Ending, final_text: str | None) -> dict[str, float]:
        return final_rewards(bool(self._info["tasksuccess"]), self._reward)

    @property
    def valid_commands(self) -> list[str]:
        return sorted(self._info["validActions"])

    def gold_path(self) -> list[str]:
        with self._engine(with_gold_path=True) as engine:
            path = list(engine.getGoldActionSequence())
        return list(itertools.dropwhile(_SHOWN_AT_THE_START.__contains__, path))

    @contextmanager
    def _engine(self, *, with_gold_path: bool = False) -> Iterator[Any]:
        """Hold the engine, with this episode's game in it."""
        with _IN_USE:
            is_loaded, TextWorldExpress._playing = TextWorldExpress._playing is self, None
            try:
                engine = _start_engine()
                if with_gold_path or not is_loaded:
                    self._replay(engine, with_gold_path)
                yield engine
            except Py4JJavaError as error:
                raise ValueError(str(error.java_exception)) from None
            except Py4JError as error:
                _start_engine.cache_clear()
                raise ToolUnavailable(f"TextWorldExpress's Java process has ended: {error}") from None
            TextWorldExpress._playing = self

    def _replay(self, engine: Any, with_gold_path: bool) -> None:
        setup = self._setup
        parameters = ",".join(f"{name}={int(value)}" for name, value in setup.options.items())
        if (engine.gameName, engine.gameParams) != (setup.game, parameters):
            try:
                engine.load(setup.game, parameters)
            except ValueError:
                engine.gameName = None
                raise
        fold = _FOLDS[min(setup.seed // PACKAGES["textworld-express"].seeds_per_split, len(_FOLDS) - 1)]
        engine.reset(seed=setup.seed, gameFold=fold, generateGoldPath=with_gold_path)
        for action in self._actions:
            engine.step(action)

    def _result(self, text: str, reward: float | None = None, *, done: bool = False) -> ToolResult:
        info = self._info
        actions = self.valid_commands if self._shows_actions and not done else ()
        key = hashlib.sha256(str([info["look"], info["inventory"], info["score"]]).encode()).hexdigest()[:16]
        return ToolResult(with_actions(compact(text), actions), reward=reward, state_key=key, done=done)


def environment(entry: str) -> type[Environment]:
    if shutil.which("java") is None:
        raise UserError("textworld-express needs Java. On Debian or Ubuntu: apt install default-jre-headless.")
    return TextWorldExpress


def gold_path(task: Task) -> list[str]:
    game = TextWorldExpress()
    game.open(task, 0)
    return game.gold_path()
