"""What the adapters of text games share: task fields, outcomes, commands and random state."""

import random
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from agent_rl_proto.records import NOT_WON, WON, Task

T = TypeVar("T")

_GLOBAL_RANDOM = threading.Lock()


class Setup:
    """The game, seed and options of a task. An adapter takes its own options, and passes the rest to the package."""

    def __init__(self, task: Task, field: str) -> None:
        self.game: str = task.data.get(field, "")
        self.seed: int = task.data.get("seed", -1)
        options = task.data.get("options") or {}
        if not isinstance(self.game, str) or not (self.game or field == "openenv"):
            raise ValueError(f"task '{task.id}' needs the name of a game in its field '{field}'")
        if type(self.seed) is not int or self.seed < 0 or not isinstance(options, dict):
            raise ValueError(f"task '{task.id}' needs a whole number as its 'seed', and any 'options' as an object")
        self.options: dict[str, Any] = dict(options)

    def choose(self, option: str, *values: T) -> T:
        """Take one of the adapter's own options. Its first value is the default."""
        value: T = self.options.pop(option, values[0])
        if value not in values:
            raise ValueError(f"the option '{option}' must be {' or '.join(str(one).lower() for one in values)}")
        return value

    def reject_other_options(self, supported: str) -> None:
        """Raise if an option has not been taken, for an adapter that passes none to its package."""
        if unknown := next(iter(self.options), None):
            raise ValueError(f"the option '{unknown}' is not supported. {self.game} {supported}")


def final_rewards(won: bool, reward: str) -> dict[str, float]:
    """Return a finished game's outcome, with its reward if the option `reward` says that only a win pays."""
    return {WON if won else NOT_WON: 0.0} | ({"win": float(won)} if reward == "win" else {})


def first_command(text: str) -> str:
    """Return a turn's first command for a text adventure, in lower case. A game would run any others unseen."""
    return " ".join(re.split(r"[.,!\n]|\bthen\b", text.lower().lstrip("> \n"))[0].split())


def compact(text: str) -> str:
    """Remove a text adventure's blank lines and padding."""
    return "\n".join(" ".join(words) for line in text.splitlines() if (words := line.split()))


def with_actions(text: str, actions: Sequence[str]) -> str:
    return f"{text}\nCommands: {', '.join(actions)}" if actions else text


class OwnRandom:
    """Gives a game a state of its own in the global random generators, which GEM and TextArena seed and draw from.

    Without it, concurrent episodes would disturb each other, and a seed would not determine its game.
    """

    def __init__(self, seed: int) -> None:
        import numpy as np  # Those packages bring it, and the tool SDK alone does not.

        self._states: Any = random.Random(seed).getstate(), np.random.RandomState(seed % 2**32).get_state()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        import numpy as np

        with _GLOBAL_RANDOM:
            random.setstate(self._states[0])
            np.random.set_state(self._states[1])
            try:
                yield
            finally:
                self._states = random.getstate(), np.random.get_state()
