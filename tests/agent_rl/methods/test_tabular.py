"""The advantages from a table of a group's Q values, and the loss that imitates the turns they favor."""

from functools import partial

import pytest

from agent_rl.methods import Batch
from agent_rl.methods.advantages.tabular import batch_td, tabular_q
from agent_rl.methods.losses.weighted_sft import crr
from tests.support.bandit import paying
from tests.support.builders import episode, step
from tests.support.stored import offline, store_with, walked

optimistic_td = partial(batch_td, initial_value=1)


def path(*moves, **fields):
    return episode(*(step(reward, state=state, text=action) for state, action, reward in moves), **fields)


def advantages(*episodes, method=tabular_q):
    found = method([episodes], gamma=0.5)
    return [found[own.id] for own in episodes]


def test_a_failure_gets_credit_for_reaching_a_state_from_which_another_episode_won():
    lost = path(("hall", "wait", 0), ("hall", "up", 0), ("attic", "down", 0), ("hall", "quit", 0))
    won = path(("attic", "open", 0), ("chest", "take", 1))
    # V is 1 at the chest, 0.5 in the attic and 0.25 in the hall.
    assert advantages(lost, won) == [[0, 0.25 - 0.125, 0.125 - 0.25, -0.125], [0.5 - 0.25, 1 - 0.5]]


def test_an_action_is_worth_the_mean_of_its_outcomes_and_not_its_luckiest():
    bets = [path(("table", "bet", reward)) for reward in (1, 0, 0, 0)]
    assert advantages(*bets, path(("table", "leave", 0.6))) == [pytest.approx([0.25 - 0.3])] * 4 + [[0.3]]


def test_the_turn_limit_does_not_count_against_the_last_action():
    cut = path(("hall", "up", 0), reason="max_turns")
    cut.turns[0].next_state = "attic"
    assert advantages(cut, path(("attic", "take", 1))) == [[0.25], [0.5]]


def test_a_reward_in_a_loop_is_summed_and_no_reward_gives_no_advantage():
    loop = path(("mill", "turn", 1), reason="max_turns")
    loop.turns[0].next_state = "mill"
    assert advantages(loop) == [pytest.approx([2 - 1])]
    assert advantages(path(("hall", "wait", 0), ("hall", "up", 0))) == [[0, 0]]


def test_crr_imitates_the_positive_advantages_equally():
    assert crr(Batch([], {"a": [0.01, 3.0, 0.0], "b": [-1.0, [0.5, -0.5]]})) == {"a": [1, 1, 0], "b": [0, [1, 0]]}


def test_the_policy_learns_the_short_way_from_logs_whose_success_wastes_its_turns(bandit, tmp_path):
    waits = [("q1", "b", 0)] * 3
    source = store_with(tmp_path / "logs.db", [walked(*waits, ("q1", "a", 0), ("q2", "c", 1))])
    stitched = bandit.train(**offline(source, learn__advantage="tabular_q", learn__loss="crr", learn__steps=12))
    filtered = bandit.train(**offline(source, learn__loss="sft", learn__steps=12))
    assert stitched.probabilities("q1")["a"] > 0.8 > 0.4 > filtered.probabilities("q1")["a"]
    assert stitched.probabilities("q2")["c"] > 0.8


def test_batch_td_does_not_blame_a_good_action_for_a_later_mistake():
    won = path(("hall", "up", 0), ("attic", "take", 1))
    slipped = path(("hall", "up", 0), ("attic", "jump", 0))
    left = path(("hall", "quit", 0))
    # V is 0.5 in the attic, so going up is worth 0.25 in both episodes.
    assert advantages(won, slipped, left, method=batch_td) == [[0.125, 1], [0.125, -1], [-0.25]]


def test_batch_td_gives_equal_episodes_no_advantage_even_if_they_waste_turns():
    episodes = [path(("hall", "wait", 0), ("hall", "up", 0), ("attic", "take", 1)) for _ in range(3)]
    assert advantages(*episodes, method=batch_td) == [[0, 0, 0]] * 3


def test_batch_td_compares_a_turn_that_has_no_peer_with_a_wasted_turn():
    alone = path(("hall", "up", 0), ("attic", "wait", 0), ("attic", "take", 1))
    # In the attic V = (0.5 V + 1) / 2 = 2/3, so waiting there and going there are both worth 1/3.
    found = advantages(alone, path(("hall", "quit", 0)), method=batch_td)
    assert found == [pytest.approx([1 / 3, 0, 2 / 3]), pytest.approx([-1 / 3])]


def test_an_optimistic_initial_value_ranks_the_failures_of_a_group_by_how_long_they_went_on():
    fell, went_on = path(("shore", "hole", 0)), path(("shore", "ice", 0), ("lake", "hole", 0))
    assert advantages(fell, went_on, method=batch_td) == [[0], [0, 0]]
    # On the lake V = (1 + 0) / 2, so going there is worth 1/4, and so is wasting a turn there.
    assert advantages(fell, went_on, method=optimistic_td) == [[-0.25], [0.25, -0.25]]


def test_an_optimistic_initial_value_prefers_a_new_state_to_a_wasted_turn():
    stayed, left = (path(("shore", action, 0), reason="max_turns") for action in ("wait", "ice"))
    stayed.turns[0].next_state, left.turns[0].next_state = "shore", "lake"
    # Leaving is worth 1/2. On the shore V = (1 + 1/2 + V/2) / 3 = 3/5, so waiting is worth 3/10.
    assert advantages(stayed, left, method=optimistic_td) == [pytest.approx([-0.2]), pytest.approx([0.2])]


def test_stalling_until_the_turn_limit_earns_a_final_reward_only_once():
    stalled = path(("desk", "wait", 0), reward=1, reason="max_turns")
    stalled.turns[0].next_state = "desk"
    assert advantages(stalled, path(("desk", "finish", 0), reward=1), method=batch_td) == [[0], [0]]


def test_batch_td_counts_a_turn_that_forks_share_once():
    parent, left = path(("hall", "up", 0), ("attic", "take", 1)), path(("hall", "quit", 0))
    forks = [path(("hall", "up", 0), ("attic", "take", 1), fork_parent=parent.id, shared_turns=1) for _ in range(3)]
    assert advantages(parent, left, *forks, method=batch_td)[:2] == [[0.5, 0], [-0.5]]


def test_the_policy_learns_the_rewarded_answer_with_batch_td(bandit):
    assert bandit.train(paying(c=1), learn__advantage="batch_td", learn__steps=10).probabilities()["c"] > 0.8
