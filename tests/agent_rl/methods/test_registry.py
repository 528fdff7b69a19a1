"""What holds for every registered method."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import agent_rl.cli.methods
import agent_rl.cli.replay
import agent_rl.cli.replay_transfer  # noqa: F401 - Each adds its commands.
from agent_rl.cli.app import app
from agent_rl.methods.advantages.base import compute_advantages
from agent_rl.methods.algorithm import Algorithm
from agent_rl.methods.catalogue import catalogue
from agent_rl.methods.registry import built_in_methods, find_method
from agent_rl.recipes.loading import load_recipe
from agent_rl_proto.errors import UserError
from agent_rl_proto.records import Reward
from docs.generators.methods import method_tests
from tests.support.builders import episode, step

ROOT = Path(__file__).parents[3]
ADVANTAGES = [found.name for found in built_in_methods() if found.slot == "advantage"]
IN_GROUPS = [name for name in ADVANTAGES if not find_method("advantage", name).takes("values")]
IN_GROUPS.remove("tabular_q")  # Its baseline is a wasted turn, and not the other episodes of the group.

_rewards = st.sampled_from([0.0, 0.1, 0.2, 1.0]) | st.floats(-1e6, 1e6)
_turns = st.tuples(_rewards, st.sampled_from([None, "a", "b"]), st.sampled_from([None, 0.0, -1.0]), st.floats(0, 1))
_episodes = st.tuples(st.lists(_turns, min_size=1, max_size=3), st.none() | _rewards | _rewards)
batches = st.lists(st.lists(_episodes, min_size=1, max_size=4), max_size=3)


def build(specs):
    """No two episodes of a group are equally long, so that there is no tie to break."""
    groups = [[] for _ in specs]
    for group, members in zip(groups, specs, strict=True):
        for index, (turns, reward) in enumerate(members):
            steps = [step(own + (cost or 0), state=state, tokens=[7] * 4**index) for own, state, cost, _ in turns]
            group.append(episode(*steps, reward=reward, success=(reward or 0) >= 1, index=index))
            for number, (turn, (_, _, cost, value)) in enumerate(zip(group[-1].turns, turns, strict=True)):
                turn.value = value
                if cost is not None:
                    group[-1].rewards += [Reward(name=n, value=cost, scorer="", turn=number) for n in ("cost", "sound")]
    return groups


def advantages(name, groups):
    worth = {e.id: [turn.value / 2 for turn in e.turns] for group in groups for e in group}
    return compute_advantages(find_method("advantage", name), groups, action_values=worth)


@settings(max_examples=40)
@given(batches, st.randoms(use_true_random=False))
def test_advantages_are_finite_and_ignore_order_and_unscored_episodes(specs, chance):
    groups = build(specs)
    before = repr(groups)
    scored = [[e for e in chance.sample(group, len(group)) if e.reward is not None] for group in groups]
    for name in ADVANTAGES:
        found, shuffled = advantages(name, groups), advantages(name, scored[::-1])
        assert found.keys() == {e.id for group in scored for e in group}, name
        assert all(math.isfinite(value) for own in found.values() for value in own), name
        assert shuffled == {key: pytest.approx(own, rel=1e-6, abs=1e-6) for key, own in found.items()}, name
    assert repr(groups) == before


@pytest.mark.parametrize("name", IN_GROUPS)
def test_a_group_of_one_and_a_solved_group_get_exactly_zero(name):
    for rewards in ([0.7], [1.0] * 8):
        group = [episode(reward=reward, success=reward == 1) for reward in rewards]
        for member in group:
            member.turns[0].value = member.reward
        found = advantages(name, [group])
        assert list(found.values()) == [[0]] * len(rewards)


def test_every_entry_has_a_summary_and_names_a_test_that_exists():
    def exists(test):
        path, _, name = test.partition("::")
        return (ROOT / path).is_file() and re.search(rf"^(async )?def {name}\(", (ROOT / path).read_text("utf-8"), re.M)

    tests = method_tests()
    assert sorted(tests) == sorted((entry.slot, entry.name) for entry in catalogue()), "Update docs/method_tests."
    assert [key for key, own in tests.items() if own.keys() - {"learning"} != {"formula"}] == []
    assert [test for own in tests.values() for test in own.values() if not exists(test)] == []
    assert [entry.name for entry in catalogue() if not entry.summary.endswith(".")] == []


def test_every_example_file_is_listed():
    files = {Path(entry.file) for entry in catalogue() if entry.file}
    assert files == set((ROOT / "examples" / "methods").glob("*.py")), "Update agent_rl/methods/listed."


def test_the_command_lists_every_slot_without_torch():
    program = "import sys, agent_rl.cli\ntry: agent_rl.cli.main()\nfinally: assert 'torch' not in sys.modules"
    listed = json.loads(subprocess.check_output([sys.executable, "-c", program, "methods", "--json"]))
    assert {("advantage", "ngrpo"), ("sampler", "dapo"), ("reward", "f1")} <= {(e["slot"], e["name"]) for e in listed}
    assert {e["name"]: e["fidelity"] for e in listed}.items() >= {"d2o": "adapted", "grpo": "faithful"}.items()
    assert str(ROOT / "examples/methods/d2o.py") in CliRunner().invoke(app, ["methods", "d2o"]).stdout
    assert "best_reward = 1.0" in CliRunner().invoke(app, ["methods", "ngrpo"]).stdout
    assert "Did you mean 'ngrpo'" in str(CliRunner().invoke(app, ["methods", "ngrop"]).exception)


# `batch_td` averages the rewards of equal actions, so it can favor an episode only if its answer differs.
@pytest.mark.parametrize(("answers", "names"), [("aa", sorted({*IN_GROUPS} - {"batch_td"})), ("ab", IN_GROUPS)])
def test_replay_advantages_serves_every_method_that_needs_no_critic(tmp_path, answers, names):
    def line(number, reward):
        messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": answers[reward]}]
        return {"id": f"e{number}", "group": "g", "messages": messages, "turns": [{"value": 0.25}], "reward": reward}

    lines = [line(number, reward) for number, reward in enumerate([1, 0, 0, 0])]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))

    def replay(*arguments):
        command = ["replay", *arguments, "--store", str(tmp_path / "store.db"), "--json"]
        return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)

    replay("import", str(tmp_path / "log.jsonl"))
    for name in names:
        found = replay("advantages", "--method", name)
        assert found["e0"] > found["e3"], name
    found = replay("advantages", "--method", "ngrpo", "--param", "best_reward=2")
    assert found["e3"] == pytest.approx([-0.6708], abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"learn.advantage": "ngrpo", "learn.sampler": "dapo"}, "'dapo' drops those very groups"),
        ({"learn.strategy": "guide", "learn.sampler": "dapo"}, "'guide': it is meant for groups that all fail"),
        ({"rollout.group_size": 1, "learn.sampler": "dapo"}, "would drop them all"),
        ({"rollout.group_size": 1, "learn.advantage": "reinforce_pp"}, "baseline = false"),
        ({"learn.advantage": "safe_rlhf"}, "nothing in reward.use gives one"),
        ({"learn.selection": "rorecomp"}, "rounds up to all of them"),
        ({"learn.selection": "rorecomp", "rollout.group_size": 8, "learn.loss": "drpo"}, "learn.selection"),
        ({"learn.sampler": "curriculum", "replay.offline_steps": "all"}, "every step of this recipe is offline"),
        ({"learn.selection": "pf_ppo", "learn.strategy": "arpo"}, "share their first turns"),
        ({"learn.selection": "dapo"}, "'dapo' belongs in learn.sampler"),
        ({"learn.advantage": "ngrpo", "learn.advantage_params.best_reward": math.inf}, "finite"),
    ],
)
def test_senseless_combinations_are_refused_with_the_reason(keys, reason):
    with pytest.raises(UserError, match=re.escape(reason)):
        Algorithm(load_recipe("search", keys))


def test_a_state_that_is_not_json_is_named(tmp_path):
    (tmp_path / "mine.py").write_text("def keep(groups, state):\n    state['seen'] = {1}\n    return {}\n")
    algorithm = Algorithm(load_recipe("search", {"learn.advantage": f"{tmp_path}/mine.py:keep"}))
    algorithm.batch([], [], {})
    with pytest.raises(UserError, match="may keep only JSON"):
        algorithm.states()


def test_the_example_adds_an_advantage_in_under_twenty_lines(take_steps):
    folder = ROOT / "examples" / "own_advantage"
    assert len((folder / "fewer_calls.py").read_text().splitlines()) < 20
    learn = load_recipe(folder / "recipe.toml").learn
    group = [episode(*[step(query="q")] * calls, reward=r, success=bool(r)) for calls, r in ((1, 1), (2, 1), (1, 0))]
    found = compute_advantages(find_method("advantage", learn.advantage, learn.advantage_params), [group])
    assert list(found.values()) == [[0.5], [0.5 / 3] * 2, [-2 / 3]]
    take_steps(learn__advantage=learn.advantage)
