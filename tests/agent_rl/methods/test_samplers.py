import random
from types import SimpleNamespace

import pytest

import agent_rl
from agent_rl.methods.samplers import curriculum, dapo, greedy_failures
from agent_rl.training.train_step import TrainStep
from agent_rl_proto.records import Task
from tests.support.builders import episode, step

USED = """
SELECT step, number, min(oldest_version) AS oldest, count(DISTINCT episodes.reward) AS rewards
FROM uses JOIN episodes ON episodes.id = uses.episode_id JOIN groups ON groups.id = episodes.group_id
JOIN turns ON turns.episode_id = episodes.id GROUP BY step, number ORDER BY step, number
"""


def candidate(*outcomes, number=0, round=1, task="t", **data):
    episodes = [episode(reward=o, success=bool(o)) if isinstance(o, float | int | None) else o for o in outcomes]

    async def play():
        return episodes

    async def probe():
        return episodes[0]

    return SimpleNamespace(
        task=Task(id=task, data=data), number=number, round=round, chance=random.Random(number), play=play, probe=probe
    )


async def test_dapo_refills_groups_of_equal_rewards_until_its_rounds_are_spent():
    groups = [(0, 1), (0, 0), (1, 1), (0.3, 0.1 + 0.2), (1, None), (None, None)]
    assert [await dapo(candidate(*rewards)) for rewards in groups] == [True] + [False] * 5
    assert [await dapo(candidate(0, 0, round=n), rounds=3) for n in (2, 3)] == [False, True]
    games = [episode(step(sign, agent="x"), step(-sign, agent="o")) for sign in (1, -1)]
    assert await dapo(candidate(*games))


async def test_greedy_failures_keeps_the_tasks_whose_probe_fails():
    assert [await greedy_failures(candidate(outcome)) for outcome in (1, 0, 1, 0)] == [False, True, False, True]


async def test_the_curriculum_favours_tasks_near_even_odds():
    for outcomes, expected in {(1, 0): 1, (1, 0, 0, 0): 0.75, (0, 0): 0.1, (1, 1): 0.1}.items():
        state = {}
        kept = [await curriculum(candidate(*outcomes, number=n), state) for n in range(400)]
        assert kept[0]
        assert sum(kept) / 400 == pytest.approx(expected, abs=0.05)
        assert len(state["t"]) == 4


async def test_the_curriculum_can_judge_new_tasks_by_a_field():
    state = {}
    kept = [await curriculum(candidate(0, number=n, task=str(n), level=5), state, by="level") for n in range(100)]
    assert sum(kept) < 20
    with pytest.raises(agent_rl.UserError, match="no field 'level'"):
        await curriculum(candidate(0), state, by="level")


@pytest.mark.parametrize("by", ["", "level"])
async def test_the_curriculum_keeps_the_success_rates_of_environments_apart(by):
    state, kept = {}, {"sql": 0, "qa": 0}
    for number in range(100):
        for name, outcomes in (("sql", (1, 1)), ("qa", (1, 0))):
            kept[name] += await curriculum(candidate(*outcomes, number=number, level=1, _environment=name), state, by)
    assert kept["sql"] < 20
    assert kept["qa"] == 100


@pytest.mark.parametrize("staleness", [0, 2])
def test_dapo_fills_each_step_with_signal_within_the_staleness_bound(take_steps, staleness):
    run = take_steps(
        learn__sampler="dapo",
        learn__sampler_params={"rounds": 100},
        learn__steps=4,
        rollout__group_size=4,
        rollout__max_staleness=staleness,
    )
    used, dropped = run.sql(USED), sum(line["dropped_groups"] for line in run.metrics)
    assert {row["step"] for row in used} == {1, 2, 3, 4}
    assert all(row["rewards"] == 2 and row["step"] - 1 - row["oldest"] <= staleness for row in used)
    assert dropped
    assert run.summary["episodes"] == 4 * (len(used) + dropped)


@pytest.mark.parametrize("name", ["dapo", "curriculum"])
def test_a_run_stopped_in_a_step_goes_on_to_the_same_groups(take_steps, monkeypatch, name):
    keys = {"learn__sampler": name, "learn__steps": 3, "rollout__group_size": 6}
    straight, learn = take_steps(**keys), TrainStep.forward_backward

    async def stopping(train_step, batch, algorithm):
        if train_step._progress.steps == 2:
            raise agent_rl.RunStopped
        await learn(train_step, batch, algorithm)

    with monkeypatch.context() as patch, pytest.raises(agent_rl.RunStopped):
        patch.setattr(TrainStep, "forward_backward", stopping)
        take_steps("stopped", **keys)
    assert take_steps("stopped", **keys).sql(USED) == straight.sql(USED)
    assert straight.sql(USED)[-1]["number"] > 5


def test_probes_are_greedy_and_never_learned_from(take_steps):
    run = take_steps(learn__sampler="greedy_failures")
    probes = "FROM episodes JOIN groups ON groups.id = group_id WHERE source = 'probe' AND temperature = 0"
    failed = [row["number"] for row in run.sql(f"SELECT number {probes} AND NOT success ORDER BY 1")]
    assert [row["number"] for row in run.sql(USED)] == failed


@pytest.mark.parametrize(
    ("body", "message"),
    [("return False", "did not fill a batch"), ("pass", "True or False"), ("return 1 / 0", "ZeroDivisionError")],
)
def test_a_users_broken_sampler_stops_the_run_with_the_reason(take_steps, tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"def keep(candidate):\n    {body}\n")
    with pytest.raises((agent_rl.RunStopped, agent_rl.UserError), match=message):
        take_steps(learn__sampler=f"{tmp_path}/mine.py:keep")
