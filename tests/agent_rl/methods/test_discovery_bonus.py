"""The shaping `discovery_bonus`, on a corridor whose only reward is too far away to be found by chance."""

import pytest

from agent_rl.methods.registry import find_method
from agent_rl.methods.shaping.base import shape
from agent_rl_proto.records import NOT_WON, WON
from agent_rl_tools import Environment, ToolResult, tool
from tests.support.builders import episode, step

LENGTH = 6


class Corridor(Environment):
    """The move "a" leads to the next room, and any other stays in place."""

    def open(self, task, seed):
        self.room = 0
        return ToolResult("q1", state_key="0")

    @tool(takes_text=True)
    def act(self, text: str) -> ToolResult:
        """Make a move."""
        self.room += text.removeprefix("answer: ").startswith("a")
        return ToolResult("q1", state_key=str(self.room), done=self.room == LENGTH)

    def score(self, ending, final_text):
        return {WON: 1.0} if self.room == LENGTH else {NOT_WON: 0.0}


def walk(*states, **fields):
    made = episode(*(step(state=state) for state in states[:-1]), **fields)
    for turn, following in zip(made.turns, states[1:], strict=True):
        turn.next_state = following
    return made


def shaped_rewards(*group):
    [shaped] = shape([find_method("shaping", "discovery_bonus", {"bonus": 0.25})], [group])
    return [[turn.reward for turn in own.turns] for own in shaped]


def test_only_the_first_visit_to_a_state_earns_the_bonus():
    returning, ending = walk(*"abbabc", reward=-1), walk("a", "b", None)
    assert shaped_rewards(returning, ending, walk(None, None)) == [[0.25, 0, 0, 0, -0.75], [0.25, 0], [0]]


def test_losing_is_not_a_discovery():
    lost = walk("dialog", "menu", "game over")
    lost.turns[-1].done = True
    assert shaped_rewards(lost, walk("dialog", "menu", "menu")) == [[0.25, 0], [0.25, 0]]


def test_a_group_with_a_success_gets_no_bonus():
    assert shaped_rewards(walk(*"abc"), walk(*"ad", reward=1, success=True)) == [[0, 0], [1]]


@pytest.mark.slow
def test_the_policy_finds_a_distant_reward_only_with_the_bonus(bandit):
    keys = {"tools__use": [Corridor], "rollout__max_turns": LENGTH, "learn__steps": 8, "learn__advantage": "grpo"}
    raw, shaped = (bandit.train(**keys, learn__shaping=shaping).metrics[-2:] for shaping in ([], ["discovery_bonus"]))
    assert sum(line["success"] for line in raw) == 0
    assert sum(line["success"] for line in shaped) / 2 > 0.5
