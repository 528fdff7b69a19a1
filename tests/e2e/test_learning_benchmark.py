"""The summary that `benchmarks/learning.py` makes of the seeds of an experiment."""

import pytest

import agent_rl
from agent_rl.run_dir.run_dir import RunDir
from benchmarks.learning_runs import Options, compared, curve, gain_over_sft


@pytest.mark.slow
def test_the_gain_over_seeds_is_the_mean_of_the_gains_that_the_runs_report(doors_recipe, tmp_path):
    keys = {"learn.steps": 6, "tasks.eval": [{"question": "left", "answer": "red", "seed": 1}], "eval.samples": 32}
    runs = [RunDir(tmp_path / str(seed)) for seed in range(2)]
    summaries = [
        agent_rl.train(doors_recipe, out=run.path, overrides={"seed": seed} | keys) for seed, run in enumerate(runs)
    ]
    result = compared([(run, "before") for run in runs], [(run, "after") for run in runs])
    assert result["gain"] != 0
    for name, key in {"sft": "eval_before", "rl": "eval_after", "gain": "gain"}.items():
        assert result[name] == pytest.approx(sum(summary[key] for summary in summaries) / 2)
    steps = zip(*(run.metrics() for run in runs), strict=True)
    assert curve(runs) == pytest.approx([(a["success"] + b["success"]) / 2 for a, b in steps])


@pytest.mark.slow
def test_each_seed_continues_from_its_own_model_and_is_compared_with_it(doors_recipe, tmp_path):
    keys = ['tasks.eval=[{question = "left", answer = "red", seed = 1}]', "eval.samples=32", "learn.steps=2"]
    options = Options(tmp_path, 2, keys, xquad=tmp_path)
    warm_ups = options.train("first", doors_recipe)
    runs = options.train_from(warm_ups, "second", doors_recipe)
    started = [(run.saved_recipe().seed, run.saved_recipe().model.name) for run in runs]
    assert started == [(seed, str(tmp_path / "first" / f"seed={seed}" / "model")) for seed in range(2)]
    assert [seed["sft"] for seed in gain_over_sft(runs)["seeds"]] == [run.summary()["eval_before"] for run in runs]
