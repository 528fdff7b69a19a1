"""Names the standard environments, and parses their task sources, such as `gem://game:Sokoban-v0-easy?split=test`."""

import importlib
import json
import re
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, Self
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from agent_rl_proto.errors import UserError
from agent_rl_proto.records import Task

OPENENV_ENTRY = r"openenv\+https?://.+"
"""The pattern of the `tools.use` entry of an OpenEnv server."""
SPLITS = ("train", "validation", "test")
_DEFAULT_COUNT = 1000


@dataclass(frozen=True)
class Package:
    """A third-party package of environments."""

    name: str
    """Its name in task sources, in `tools.use` and as an extra."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The keys of `[rollout]` that suit its environments."""
    seeds_per_split: int = 1_000_000
    """The distance between the first seeds of two splits."""

    @property
    def field(self) -> str:
        """The field of a task that names its game. The adapter's module has the same name."""
        return self.name.replace("-", "_")

    def adapter(self) -> ModuleType:
        """Import the adapter, and with it the package."""
        try:
            return importlib.import_module(f"{__package__}.{self.field}")
        except ModuleNotFoundError as error:
            raise UserError(
                f"{self.name} is not installed ({error}): pip install '.[{self.name}]' in a clone of agent-rl."
            ) from None


_ADVENTURE = {
    "system_prompt": "You play a text game. Reply with one command, such as: go north",
    "max_turns": 20,
    "solver": "gold",
}
_PUZZLE = {"system_prompt": "End your reply with the final answer, between <answer> and </answer>.", "solver": "gold"}
_LAKE = {
    "system_prompt": "You cross a frozen lake to the goal in its bottom right corner. Do not step into a hole. "
    "Reply with one word: left, down, right or up.",
    "max_turns": 30,
}
_CARDS = {
    "system_prompt": "Cards from 1 to 13 are drawn from a shuffled deck. Guess whether the next card is higher or "
    "lower than this one. Reply with one word: higher or lower.",
    "max_turns": 155,
}
_SELF_LIMITING = {"max_turns": 100}

PACKAGES = {
    package.name: package
    for package in (
        Package("textworld", _ADVENTURE),
        Package("textworld-express", _ADVENTURE | {"max_turns": 50}, seeds_per_split=10_000),
        Package("gem", _SELF_LIMITING),
        Package("textarena", _SELF_LIMITING),
        Package("gymnasium", _LAKE),
        Package("popgym", _CARDS),
        Package("reasoning-gym", _PUZZLE),
        Package("openenv", {"max_turns": 20}),
    )
}
_SOURCE = re.compile(rf"(?:(openenv)\+(?=https?://)|(?!openenv)({'|'.join(PACKAGES)})://)([^?]*)(?:\?(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Source:
    """One split of a standard environment's tasks."""

    package: Package
    game: str
    """The game's name in its package, or the URL of an OpenEnv server."""
    options: dict[str, Any]
    split: str
    count: int

    @classmethod
    def parse(cls, text: object) -> Self | None:
        """Parse a value of `tasks.train` or `tasks.eval`, or return None if it names no standard environment."""
        if not isinstance(text, str) or not (match := _SOURCE.fullmatch(text)):
            return None
        package, game = PACKAGES[match[1] or match[2]], match[3].rstrip("/")
        if package.name == "openenv" and "@" in urlsplit(game).netloc:
            raise UserError("An OpenEnv server's URL cannot have a user name or a password.")
        try:
            options = {key: _value(value) for key, value in parse_qsl(match[4] or "", strict_parsing=True)}
        except ValueError:
            raise UserError(f"{text}: write the options as ?NAME=VALUE&NAME=VALUE.") from None
        split, count = options.pop("split", "train"), options.pop("count", _DEFAULT_COUNT)
        if not game:
            raise UserError(f"{text} names no game.")
        if split not in SPLITS:
            raise UserError(f"{text}: split must be one of {', '.join(SPLITS)}.")
        if type(count) is not int or not 0 < count <= package.seeds_per_split:
            raise UserError(f"{text}: count must be a whole number from 1 to {package.seeds_per_split:,}.")
        if "seed" in options:
            raise UserError(f"{text}: each task has a seed of its own. Choose the tasks with split and count.")
        return cls(package, game, options, split, count)

    def __str__(self) -> str:
        start = self.entry if self.package.name == "openenv" else f"{self.package.name}://{self.game}"
        options = {
            key: value if _value(str(value)) == value else json.dumps(value) for key, value in self.options.items()
        }
        return f"{start}?{urlencode(options | {'split': self.split, 'count': self.count}, quote_via=quote)}"

    @property
    def entry(self) -> str:
        """The entry of `tools.use` that runs these tasks."""
        return f"openenv+{self.game}" if self.package.name == "openenv" else self.package.name

    @property
    def is_self_play(self) -> bool:
        return self.package.name == "textarena" and self.options.get("opponent") == "self"

    @property
    def seeds(self) -> range:
        first = SPLITS.index(self.split) * self.package.seeds_per_split
        return range(first, first + self.count)

    def held_out(self, split: str, count: int) -> Self:
        """Return another split. Self-play has no score, so held-out games are against the default opponent."""
        options = {key: value for key, value in self.options.items() if not (self.is_self_play and key == "opponent")}
        return replace(self, options=options, split=split, count=min(count, self.package.seeds_per_split))

    def task(self, seed: int) -> Task:
        name = "openenv" if self.package.name == "openenv" else self.game
        return Task(id=f"{name}-{seed}", data={self.package.field: name, "seed": seed, "options": self.options})


def package_of(entry: str) -> Package | None:
    """Return the package that an entry of `tools.use` names, if it names one."""
    if re.fullmatch(OPENENV_ENTRY, entry):
        return PACKAGES["openenv"]
    return None if entry == "openenv" else PACKAGES.get(entry)


def gold_path(task: Task) -> list[str]:
    """Return the turns with which a task's package solves it, or none if it has no solver."""
    for package in PACKAGES.values():
        if package.defaults.get("solver") and package.field in task.data:
            return list(package.adapter().gold_path(task))
    return []


def _value(text: str) -> Any:
    """Read an option as JSON, or else as text. Python's spelling of a boolean is accepted too."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
