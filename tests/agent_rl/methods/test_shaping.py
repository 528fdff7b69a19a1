import copy
import json
import math
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from agent_rl.cli.replay import app as replay_app
from agent_rl.methods.advantages.base import returns_to_go, turn_rewards
from agent_rl.methods.algorithm import Algorithm
from agent_rl.methods.shaping.base import find_shaping, shape
from agent_rl.methods.signals import compare
from agent_rl.recipes.schema import Recipe
from agent_rl_proto.errors import UserError
from agent_rl_proto.records import Ending, Reward, Source, Task
from tests.support.builders import episode, step


def scored(*steps, success=None, data=None, **named):
    """An episode whose named rewards, each a number or one for each turn, are summed as the scorer would."""
    made = episode(*steps, success=success)
    made.task = Task(id="task", data=data or {})
    for name, value in named.items():
        for turn, part in enumerate(value) if isinstance(value, list) else [(None, value)]:
            made.rewards.append(Reward(name=name, value=part, scorer="test", turn=turn))
            (made if turn is None else made.turns[turn]).reward += part
    return made


def of_length(tokens, success):
    return scored(step(tokens=[7] * tokens), success=success, right=1.0 if success else -0.5)


def shaped(name, group, progress=0.0, **params):
    return shape(find_shaping([name], {name: params}), [group], progress=progress)[0]


def totals(name, group, **params):
    return pytest.approx([own.total_reward for own in shaped(name, group, **params)], abs=5e-5)


def test_par():
    group = [scored(model=score, data={"reference_rewards": [1, 3, 0]}) for score in (2.0, 20.0, -1e6)]
    assert totals("par", group) == [0.6269, 1.0, 0.0]


def test_par_keeps_the_first_episodes_of_a_task_as_its_references():
    chain = find_shaping(["par"], {})
    shape(chain, [[scored(model=1.0), scored(model=3.0)], [scored(model=0.0)]])
    for _ in range(2):
        assert shape(chain, [[scored(model=2.0)]])[0][0].total_reward == pytest.approx(0.6269, abs=5e-5)


def test_par_has_separate_references_for_one_task_id_in_two_environments():
    groups = [[scored(model=score, data={"_environment": name})] for name, score in (("sql", 0.0), ("qa", 10.0))]
    assert [group[0].total_reward for group in shape(find_shaping(["par"], {}), groups)] == [0.5, 0.5]


def answering(text, correct):
    return scored(step(text=text), success=correct, right=float(correct))


def test_rlcr():
    group = [answering(f"answer: x\nconfidence: {q}", c) for c in (True, False) for q in (0.9, 0.2)]
    assert totals("rlcr", group) == [0.99, 0.36, -0.81, -0.04]


def test_under_rlcr_no_confidence_is_worse_than_the_worst_one():
    group = [answering("x confidence: 1", False), answering("x", True), answering("x confidence: 7", False)]
    assert totals("rlcr", group) == [-1, -2, -2]


@pytest.mark.parametrize("tenths", range(11))
def test_under_rlcr_the_true_chance_is_the_best_confidence_to_state(tenths):
    def expected(stated):
        right, wrong = shaped("rlcr", [answering(f"confidence: {stated / 10}", c) for c in (True, False)])
        return tenths * right.total_reward + (10 - tenths) * wrong.total_reward

    assert max(range(11), key=expected) == tenths


def test_laser():
    group = [of_length(900, True), of_length(1500, True), of_length(800, False), of_length(1024, True)]
    assert totals("laser", group, target=1024) == [1.5, 1, -0.5, 1.5]


def test_a_log_without_token_ids_does_not_count_as_short():
    with pytest.raises(UserError, match="no token ids to count"):
        shaped("laser", [of_length(0, True)])


def test_laser_d():
    def groups(successes, cover):
        lengths = [1024 * (1 + sum(place / 40 >= share for share in cover)) - 100 for place in range(40)]
        return [[of_length(n, i < successes) for i, n in enumerate(lengths[start::5])] for start in range(5)]

    batch = groups(6, [0.1, 0.3, 0.7]) + groups(3, [0.05, 0.2, 0.6]) + groups(2, [0, 0.1, 0.5])
    chain, metrics = find_shaping(["laser_d"], {"laser_d": {"grid": 1024, "every": 2}}), {}
    first = shape(chain, batch, metrics)[0]
    assert [metrics[f"{name}_target"] for name in ("easy", "medium", "hard")] == [2048, 3072, 4096]
    assert [own.total_reward for own in first] == [1.5, 1.5, 1.5, 1, 1, 1, -0.5, -0.5]
    for target in (2048, 1024):  # It is set anew at every second step.
        shape(chain, [[of_length(5, True) for _ in range(8)]], metrics)
        assert metrics["easy_target"] == target


@pytest.mark.parametrize(
    ("scores", "clip", "expected"),
    [
        ([0.9, 0.3, 0.8, 0.6], True, [0.2, -0.2, 0, 0]),
        ([0.9, 0.3, 0.8, 0.6], False, [0.6, -0.5, 0.8, 0]),
        ([0.1], True, [0]),
    ],
)
def test_clip_delta(scores, clip, expected):
    (own,) = shaped("clip_delta", [scored(*(step() for _ in scores), model=scores)], alpha=1, clip=clip)
    assert turn_rewards(own) == pytest.approx(expected)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_under_clip_delta_a_return_depends_on_no_later_score(scores):
    (own,) = shaped("clip_delta", [scored(*(step() for _ in scores), model=scores, right=1.0)])
    assert returns_to_go(own) == pytest.approx([*(1 + 0.2 * min(score - 0.5, 0) for score in scores[:-1]), 1])


def test_conciseness():
    group = [scored(success=right, right=float(right), concise=0.8) for right in (True, True, True, False)]
    assert totals("conciseness", group, progress=0.5) == [2.0894, 2.0894, 2.0894, 0]


def test_tool_cost_charges_the_turn_that_made_the_call():
    group = [scored(step(query="a"), step(query="b"), step(), right=1.0)]
    assert turn_rewards(shaped("tool_cost", group, cost=0.1)[0]) == [-0.1, -0.1, 1]
    assert totals("tool_cost", group, by_tool={"search": 0.25}) == [0.5]


def test_dpa():
    direction = {"helpful": math.cos(math.radians(-30)), "verbose": -0.5}
    group = [scored(helpful=80.0, verbose=60.0), scored(helpful=70.0, verbose=[20.0])]
    assert totals("dpa", group, weights=direction) == [39.2820, 50.6218]
    own = scored(helpful=80.0, verbose=60.0, other=1.0, data={"weights": {"helpful": 1}})
    assert totals("dpa", [own], weights=direction) == [51]


def test_dpa_warns_once_of_a_weight_that_fits_no_reward(caplog):
    chain = find_shaping(["dpa"], {"dpa": {"weights": {"helpfull": 2}}})
    for _ in range(2):
        shape(chain, [[scored(helpful=1.0)]])
    assert caplog.text.count("Did you mean 'helpful'?") == 1


def test_heron():
    pairs = [((1, -9), (0, -2)), ((1, -9), (1, -4)), ((1, -4), (1, -5))]
    assert [compare(one, other, (0.5, 2)) for one, other in pairs] == [1, -1, 0]
    group = [scored(*[step()] * turns, success=right) for right, turns in [(1, 4), (1, 5), (1, 9), (0, 2)]]
    assert totals("heron", group) == [1, 0.6667, 0.3333, 0]
    assert totals("heron", group, margin=0.8) == [0.8333, 0.8333, 0.3333, 0]


def test_each_shaping_of_a_chain_gets_the_rewards_of_the_one_before():
    group = [scored(step(query="a"), step(), model=2.0, data={"reference_rewards": [1]})]
    one, other = (
        shape(find_shaping(names, {"tool_cost": {"cost": 1}}), [group])[0][0].total_reward
        for names in (["tool_cost", "par"], ["par", "tool_cost"])
    )
    assert (one, other) == pytest.approx((0.5, 0.7311 - 1), abs=5e-5)


NAMES = ["par", "rlcr", "laser", "laser_d", "clip_delta", "conciseness", "tool_cost", "dpa", "heron"]


@st.composite
def episodes(draw):
    scores = draw(st.lists(st.floats(0, 1), min_size=1, max_size=3))
    last = step(text=draw(st.sampled_from(["x", "confidence: 0.3"])), tokens=[7] * draw(st.integers(1, 5)))
    steps = [*(step(query="q") for _ in scores[1:]), last]
    return scored(*steps, success=draw(st.booleans()), model=scores, right=draw(st.floats(-1e9, 1e9)), concise=0.5)


@settings(max_examples=30)
@given(st.lists(st.lists(episodes(), min_size=1, max_size=4), min_size=1, max_size=3), st.integers())
def test_shaping_is_finite_ignores_order_and_keeps_the_raw_rewards(groups, seed):
    raw, chance = (
        copy.deepcopy([[(e.reward, turn_rewards(e), e.rewards) for e in g] for g in groups]),
        random.Random(seed),
    )
    shuffled = [chance.sample(group, len(group)) for group in chance.sample(groups, len(groups))]
    shuffled[0] += [replace(groups[0][0], id="unscored", reward=None), episode(source=Source.DEMONSTRATION)]
    for name in NAMES:
        one, other = ({e.id: e for g in shape(find_shaping([name], {}), b) for e in g} for b in (groups, shuffled))
        assert other["unscored"].reward is None
        for before in (own for group in groups for own in group):
            after = one[before.id]
            assert math.isfinite(after.total_reward)
            assert turn_rewards(after) == pytest.approx(turn_rewards(other[before.id]))
            assert (after.rewards, after.success) == (before.rewards, before.success)
    assert [[(e.reward, turn_rewards(e), e.rewards) for e in g] for g in groups] == raw


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"shaping": "lazer"}, "Did you mean 'laser'"),
        ({"shaping": ["par", "par"]}, "twice"),
        ({"shaping_params": {"laser": {"target": 1}}}, "'laser' is not in learn.shaping"),
        ({"shaping": "laser", "shaping_params": {"laser": {"target": -1}}}, "shaping_params.laser.target = -1"),
        ({"shaping": "rlcr", "shaping_params": {"rlcr": {"unstated": 0}}}, "unstated = 0"),
        ({"shaping": "clip_delta", "advantage": "grpo"}, "differences cancel"),
        ({"shaping": "heron"}, "group_size is 1"),
    ],
)
def test_senseless_shaping_is_refused_with_the_recipe(keys, message):
    with pytest.raises(UserError, match=message):
        Algorithm(Recipe(learn=keys, rollout={"group_size": 1}))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("conciseness", {"consise": 1.0}, "no reward named 'concise'. Its rewards are: consise"),
        ("clip_delta", {"model": 1.0}, "no reward named 'model' for each turn"),
        ("par", {"data": {"reference_rewards": []}}, "'reference_rewards' of task 'task' must be a list"),
        ("dpa", {"data": {"weights": [1]}}, "'weights' of task 'task' must be a table"),
    ],
)
def test_what_a_shaping_lacks_is_named(name, fields, message):
    with pytest.raises(UserError, match=message):
        shaped(name, [scored(**fields)])


@pytest.mark.parametrize("result", ["None", "{}", "{id: float('nan')}", "{id: [1, 2]}", "{id: '1'}", "1 / 0"])
def test_a_users_shaping_that_goes_wrong_is_named(tmp_path, result):
    (tmp_path / "mine.py").write_text(f"def bad(groups):\n    id = groups[0][0].id\n    return {result}\n")
    with pytest.raises(UserError, match=r"learn\.shaping: .*mine\.py"):
        shape(find_shaping([f"{tmp_path}/mine.py:bad"], {}), [[scored()]])


def test_a_truncated_episode_has_stated_no_confidence():
    assert totals("rlcr", [replace(answering("confidence: 0", False), ending=Ending.TRUNCATED)]) == [-2]


@pytest.fixture
def with_scores(tmp_path):
    """Keys that add a score for each turn, and one for conciseness, neither of which decides success."""
    from benchmarks import doors

    (tmp_path / "more.py").write_text(
        "def scores(episode, task):\n"
        "    return {'model': [turn.token_ids[0] / 50 for turn in episode.turns], 'concise': 0.2}\n"
    )
    return {"reward__use": [f"{doors.__file__}:score", f"{tmp_path}/more.py:scores"]}


@pytest.mark.parametrize("name", NAMES)
def test_each_shaping_trains_and_the_raw_reward_is_reported(take_steps, with_scores, name):
    params = {"dpa": {"dpa": {"weights": {"model": -1}}}}.get(name, {})
    run = take_steps(learn__shaping=name, learn__shaping_params=params, learn__steps=1, **with_scores)
    (logged,) = run.metrics
    assert logged["reward"] == pytest.approx(run.sql("SELECT avg(total_reward) AS mean FROM episodes")[0]["mean"])
    assert logged["shaped_reward"] != pytest.approx(logged["reward"])


def test_replay_advantages_gives_what_the_learner_used(take_steps, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def times(groups, factor: float = 1):\n"
        "    return {e.id: factor * e.total_reward for group in groups for e in group}\n"
    )
    chain, params = ["tool_cost", f"{tmp_path}/mine.py:times"], {"tool_cost": {"cost": 0.3}, "times": {"factor": -2}}
    run = take_steps(learn__steps=1, learn__shaping=chain, learn__shaping_params=params)

    def replayed(*options):
        result = CliRunner().invoke(replay_app, ["advantages", "--store", str(run.folder), "--json", *options])
        by_episode = json.loads(result.stdout)
        return {(key, n): value for key, values in by_episode.items() for n, value in enumerate(values)}

    used = {(row["episode_id"], row["turn"]): row["advantage"] for row in run.sql("SELECT * FROM uses")}
    options = [*(f"--shaping={name}" for name in chain), "--param=tool_cost.cost=0.3", "--param=times.factor=-2"]
    assert replayed(*options) == pytest.approx(used)
    assert replayed() != pytest.approx(used)
