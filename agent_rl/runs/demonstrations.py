"""Derives demonstrations for search tasks, by playing a script through the real tools."""

import json
from collections.abc import Sequence

from agent_rl.runs.rollouts import Rollouts
from agent_rl.runs.setup import Setup
from agent_rl.tasks.order import task_at
from agent_rl_proto.records import Episode, Group, Task, ToolCall

_TRIES_A_DEMONSTRATION = 10


class Demonstrations:
    """Each training task has at most one. It is played when first needed, and read from the store from then on."""

    def __init__(self, setup: Setup, rollouts: Rollouts) -> None:
        self._tasks = setup.train_tasks
        self._seed = setup.recipe.seed
        self._rollouts = rollouts
        search = setup.stage.format.tools.get("search")
        self._can_search = search is not None and "query" in search.parameters.get("properties", {})

    async def for_tasks(self, indices: Sequence[int]) -> list[Episode]:
        """Only a demonstration that succeeds is of use, so some tasks may have none."""
        groups = [
            Group(series="demonstration", number=index, task=self._tasks[index], script=script)
            for index in dict.fromkeys(indices)
            if self._can_search and (script := _script(self._tasks[index]))
        ]
        played = await self._rollouts.collect(groups) if groups else []
        return [episode for (episode,) in played if episode.success and episode.reason in ("answered", "done")]

    async def for_cloning(self, count: int) -> list[Episode]:
        """Up to `count`, from the tasks that sampling will reach last."""
        positions = range(len(self._tasks))[::-1][: count * _TRIES_A_DEMONSTRATION]
        candidates = [task_at(position, len(self._tasks), self._seed) for position in positions]
        found: list[Episode] = []
        while candidates and (missing := count - len(found)):
            found += await self.for_tasks(candidates[:missing])
            del candidates[:missing]
        return found


def _script(task: Task) -> tuple[ToolCall, ...]:
    """The task's own `searches`, or else one search for its question."""
    queries = task.data.get("searches") or ([task.prompt] if isinstance(task.prompt, str) else [])
    calls = [ToolCall(name="search", arguments=json.dumps({"query": " ".join(query.split())})) for query in queries]
    return tuple(calls) if task.answers else ()
