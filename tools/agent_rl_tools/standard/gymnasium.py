"""Gymnasium's FrozenLake on random maps. The package has only numbers for cells and actions, so the text is ours."""

import hashlib
import random

import gymnasium
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from agent_rl_proto.records import Ending, Task
from agent_rl_tools.decorator import tool
from agent_rl_tools.environment import Environment
from agent_rl_tools.results import ToolResult
from agent_rl_tools.standard.catalog import PACKAGES, SPLITS
from agent_rl_tools.standard.game import Setup, final_rewards, first_command

_GAME = "FrozenLake-v1"
_MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}
"""Each move's change of row and column, in the order of the package's action numbers."""
_CELLS = {"S": "ice", "F": "ice", "H": "hole", "G": "goal"}


class FrozenLake(Environment):
    """One lake. The agent sees the four cells around it."""

    def open(self, task: Task, seed: int) -> ToolResult:
        setup = Setup(task, "gymnasium")
        if setup.game != _GAME:
            raise ValueError(f"'{setup.game}' is not supported. The only supported Gymnasium game is {_GAME}")
        self._reward = setup.choose("reward", "package", "win")
        is_slippery, rows = setup.choose("is_slippery", True, False), random_map(setup)
        setup.reject_other_options("takes 'size', 'p' and 'is_slippery'")
        self._cells = {(r, c): _CELLS[letter] for r, row in enumerate(rows) for c, letter in enumerate(row)}
        # The package's limit on steps is turned off, since it would end a game that `rollout.max_turns` only truncates.
        self._game = gymnasium.make(_GAME, desc=rows, is_slippery=is_slippery, max_episode_steps=-1)
        self._size = len(rows)
        self._position = divmod(self._game.reset(seed=setup.seed)[0], self._size)
        return self._result()

    @tool(takes_text=True, deterministic=True)
    def act(self, text: str) -> ToolResult:
        """Move left, down, right or up."""
        move = first_command(text)
        if move not in _MOVES:
            return self._result(is_error=True)
        cell, reward, terminated, _, _ = self._game.step(list(_MOVES).index(move))
        self._position = divmod(cell, self._size)
        return self._result(float(reward) if self._reward == "package" else None, done=terminated)

    def score(self, ending: Ending, final_text: str | None) -> dict[str, float]:
        return final_rewards(self._cells[self._position] == "goal", self._reward)

    def _result(self, reward: float | None = None, *, done: bool = False, is_error: bool = False) -> ToolResult:
        row, column = self._position
        around = (f"{move}: {self._cells.get((row + r, column + c), 'wall')}" for move, (r, c) in _MOVES.items())
        text = f"The game has ended, at this cell: {self._cells[row, column]}." if done else ", ".join(around)
        return ToolResult(text, reward=reward, state_key=f"{row},{column}", done=done, is_error=is_error)


def environment(entry: str) -> type[Environment]:
    return FrozenLake


def random_map(setup: Setup) -> list[str]:
    """Return the rows of a task's map. Seeds often give the same map, so its hash decides which split may have it."""
    size, p_frozen = setup.options.pop("size", 8), setup.options.pop("p", 0.8)
    if type(size) is not int or size < 4 or not isinstance(p_frozen, float) or not 0.6 <= p_frozen <= 0.9:
        raise ValueError("the option 'size' must be a whole number of at least 4, and 'p' from 0.6 to 0.9")
    split, seeds = setup.seed // PACKAGES["gymnasium"].seeds_per_split % len(SPLITS), random.Random(setup.seed)
    while True:
        rows = generate_random_map(size, p_frozen, seeds.getrandbits(64))
        if hashlib.sha256("".join(rows).encode()).digest()[0] % len(SPLITS) == split:
            return rows
