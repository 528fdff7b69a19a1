"""Joins the tasks of a run's environments into one list, and interleaves them by the environments' weights."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import overload

from agent_rl.tasks.order import task_at
from agent_rl_proto.records import ENVIRONMENT_FIELD, Task


def in_environment(task: Task, name: str | None) -> Task:
    """Return the task marked as belonging to an environment. None stands for a run without `[environments]`."""
    return task if name is None else replace(task, data={**task.data, ENVIRONMENT_FIELD: name})


def key_in_environment(task: Task, value: str) -> str:
    """Return a key for a task's id or category, which a task of another environment may also have."""
    return value if task.environment is None else f"{task.environment}/{value}"


class TaskMixture(Sequence[Task]):
    """The tasks of each environment in turn. Each task that is read from it names its environment."""

    def __init__(
        self,
        parts: Mapping[str | None, Sequence[Task]],
        weights: Mapping[str | None, float] = {},
        clone_weights: Mapping[str | None, float] = {},
    ) -> None:
        """A weight defaults to 1, and a clone weight to the weight. An environment with both at 0 is left out."""
        weights = {name: weights.get(name, 1) for name in parts}
        clone_weights = {**weights, **clone_weights}
        self._parts = [
            (name, tasks) for name, tasks in parts.items() if tasks and (weights[name] or clone_weights[name])
        ]
        self._starts = [0, *itertools.accumulate(len(tasks) for _, tasks in self._parts)]
        self._shares, self._clone_shares = self._shares_of(weights), self._shares_of(clone_weights)

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        index = range(len(self))[index]
        part = bisect.bisect(self._starts, index) - 1
        name, tasks = self._parts[part]
        return in_environment(tasks[index - self._starts[part]], name)

    def index_at(self, position: int, seed: int) -> int:
        """Return the index of the task at a position in the training order.

        The environments take turns, so every stretch of the order has each one's share. Within an environment, the
        tasks come in shuffled epochs. The order depends only on the arguments, so a resumed run continues it exactly.
        """
        # At this time fewer than `position` draws are due, so the merge can start there instead of at 0.
        time = max(position - len(self._parts), 0)
        done = {part: math.floor(time * share + Fraction(1, 2)) for part, share in self._shares.items()}
        draws = heapq.merge(*(_draws(part, share, done[part]) for part, share in self._shares.items()))
        _, part, count = next(itertools.islice(draws, position - sum(done.values()), None))
        return self._index(part, count, seed)

    def last_indices(self, limit: int, seed: int) -> list[int]:
        """Return tasks for the SFT warm-up: up to `limit` of each environment, backwards from its first epoch's end."""
        sizes = [len(tasks) for _, tasks in self._parts]
        draws = (
            itertools.islice(_draws(part, share, 0), min(sizes[part], limit))
            for part, share in self._clone_shares.items()
        )
        return [self._index(part, sizes[part] - 1 - count, seed) for _, part, count in heapq.merge(*draws)]

    def _shares_of(self, weights: Mapping[str | None, float]) -> dict[int, Fraction]:
        exact = {part: Fraction(str(weights[name])) for part, (name, _) in enumerate(self._parts) if weights[name]}
        return {part: weight / sum(exact.values()) for part, weight in exact.items()}

    def _index(self, part: int, position: int, seed: int) -> int:
        return self._starts[part] + task_at(position, len(self._parts[part][1]), seed)


def _draws(part: int, share: Fraction, start: int) -> Iterator[tuple[Fraction, int, int]]:
    """Yield an environment's draws with the times at which they are due: (k + 1/2) / share for the k-th."""
    return (((count + Fraction(1, 2)) / share, part, count) for count in itertools.count(start))
