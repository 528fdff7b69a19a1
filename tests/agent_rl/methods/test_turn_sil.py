"""`turn_sil`, which adds a self-imitation bonus to `turn` where turns have rewards of their own."""

import pytest

from agent_rl.methods.advantages.turn import turn, turn_sil
from agent_rl_storage.reward_floor import at_floor
from tests.support.builders import episode, step


def path(*moves, **fields):
    return episode(*(step(reward, state=state) for state, reward in moves), **fields)


def bonuses(*group, **params):
    plain, found = turn([group], {}), turn_sil([group], {}, **params)
    return [pytest.approx([a - b for a, b in zip(found[e.id], plain[e.id], strict=True)]) for e in group]


def test_the_turn_that_ends_a_stall_gets_the_bonus_and_the_wasted_turns_get_none():
    recovers = path(("hall", 0), ("hall", 0.5), ("attic", 0.5))
    stalls = path(("hall", 0), ("hall", 0), ("hall", 0))
    # The mean reward of the five turns in the hall is 0.1, and an episode has three turns.
    assert bonuses(recovers, stalls) == [[0, 3 * 0.4, 0], [0, 0, 0]]
    assert bonuses(recovers, stalls, weight=0.5) == [[0, 1.5 * 0.4, 0], [0, 0, 0]]


def test_progress_gets_credit_even_if_every_episode_has_the_same_total():
    quick = path(("hall", 0.5), ("attic", 0), ("attic", 0.5))
    slow = path(("hall", 0), ("hall", 0.5), ("attic", 0.5))
    assert bonuses(quick, slow) == [[0.5, 0, 0.5], [0, 0.5, 0.5]]


def test_a_reward_that_forfeits_a_larger_one_gets_no_bonus():
    greedy = path(("fork", 0.4), ("pit", 0), ("deeper", 0))
    patient = path(("fork", 0), ("road", 0), ("gate", 0), reward=0.5)
    assert bonuses(greedy, patient) == [[0, 0, 0], [0, 0, 0]]


def test_it_equals_turn_if_only_last_turns_are_rewarded():
    group = [path(("hall", 0), ("attic", 1)), path(("hall", 0), ("attic", 0), reward=0.3), path(("hall", -1))]
    assert turn_sil([group], {}, gamma=0.9) == turn([group], {}, gamma=0.9)


def test_a_group_of_one_gets_no_advantage():
    alone = path(("hall", 0), ("hall", 0.5), ("attic", 0.5))
    assert turn_sil([[alone]], {}) == {alone.id: [0, 0, 0]}


def test_each_seat_is_compared_only_with_itself():
    def game(*rewards):
        return episode(*(step(reward, state=f"round {n // 2}", agent="ab"[n % 2]) for n, reward in enumerate(rewards)))

    assert bonuses(game(5, 1, 0, 0), game(5, 0, 0, 0)) == [[0, 2 * 0.5, 0, 0], [0, 0, 0, 0]]
    assert bonuses(game(0, 0, 1, -1), game(0, 0, -1, 1)) == [[0, 0, 0, 0]] * 2


def test_the_discount_decides_whether_a_later_reward_is_larger():
    greedy, patient = path(("fork", 0.4), ("pit", 0)), path(("fork", 0), ("gate", 0), reward=0.5)
    found, plain = (method([[greedy, patient]], {}, gamma=0.5)[greedy.id] for method in (turn_sil, turn))
    assert found == pytest.approx([plain[0] + 2 * 0.2, plain[1]])


def test_a_turn_that_forks_share_counts_once_in_the_mean():
    parent, other = path(("hall", 1), ("attic", 0)), path(("hall", 0), ("cellar", 0))
    forks = [path(("hall", 1), ("attic", 0), fork_parent=parent.id, shared_turns=1) for _ in range(3)]
    assert bonuses(parent, other, *forks)[0] == [2 * 0.5, 0]


def test_an_episode_at_the_reward_floor_gets_no_bonus():
    moves = [("hall", 0.5), ("attic", 0)]
    floored, scored, stalls = at_floor(path(*moves, reward=None), 0), path(*moves), path(("hall", 0), ("cellar", 0))
    floored.reward = 0.0  # Its return ties with the scored episode's, so only the floor can rule out the bonus.
    assert bonuses(floored, scored, stalls) == [[0, 0], [2 * (0.5 - 1 / 3), 0], [0, 0]]
