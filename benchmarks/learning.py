"""Measures what RL adds to SFT on public tasks, with SmolLM2-135M. A run takes up to 30 minutes on two cores.

Runs are kept under --out. A finished one is not trained again, and an interrupted one resumes.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[0] = str(HERE.parent)

from agent_rl.console import show_logs  # noqa: E402
from agent_rl.run_dir.run_dir import RunDir  # noqa: E402
from agent_rl_proto.errors import RunStopped, UserError  # noqa: E402
from benchmarks.learning_offline import offline  # noqa: E402
from benchmarks.learning_runs import Options, Result, compared, gain_over_sft  # noqa: E402

_HALF_WAY = 18
"""The step at which a run of `textworld` has had half of its episodes."""


def browser_rl(options: Options) -> Result:
    return gain_over_sft(options.train("browser-rl", "browser-rl"))


def textworld(options: Options) -> Result:
    return gain_over_sft(_train_quests(options))


def _train_quests(options: Options, name: str = "textworld", *keys: str) -> list[RunDir]:
    return options.train(name, "textworld", f"eval.every={_HALF_WAY}", *keys)


def turn_credit(options: Options) -> Result:
    """Give `turn_sil` the same SFT models, games and steps as `grpo`, with groups of half the size.

    docs/results.md says how the settings were chosen.
    """
    recipe = HERE / "learning_turn_credit.toml"
    warm_ups = options.train("turn-credit/sft", recipe, "learn.steps=0")

    def train(advantage: str, group_size: int) -> list[RunDir]:
        keys = [f"learn.advantage={advantage}", f"rollout.group_size={group_size}"]
        return options.train_from(warm_ups, f"turn-credit/{advantage}", recipe, *keys)

    return _against_grpo(train("turn_sil", 2), "after", train("grpo", 4))


def simonsays(options: Options) -> Result:
    """Give `batch_td` and `turn` as many steps as `grpo`, with half as many episodes in each.

    Each estimator had three trials on the validation games.
    """

    def train(advantage: str, *keys: str) -> list[RunDir]:
        recipe = HERE / "learning_simonsays.toml"
        return options.train(f"simonsays/{advantage}", recipe, f"learn.advantage={advantage}", *keys)

    runs = train("batch_td", "learn.advantage_params.gamma=0.5")
    grpo = train("grpo", "learn.tasks_per_step=2", "learn.learning_rate=4e-4")
    return _against_grpo(runs, "after", grpo) | {"turn": _against_grpo(train("turn"), "after", grpo)}


def frozen_lake(options: Options) -> Result:
    params = ["learn.advantage_params.gamma=0.85", "learn.advantage_params.initial_value=0.3"]
    methods = {"batch_td": ["learn.advantage=batch_td", *params]}
    return _with_half_groups(options, "frozen-lake", HERE / "learning_frozen_lake.toml", methods)


def higher_lower(options: Options) -> Result:
    methods = {
        "turn": ["learn.advantage=turn", "learn.advantage_params.gamma=0"],
        "turn-default": ["learn.advantage=turn"],
    }
    return _with_half_groups(options, "higher-lower", HERE / "learning_higher_lower.toml", methods)


def _with_half_groups(options: Options, name: str, recipe: Path, methods: dict[str, list[str]]) -> Result:
    """Give each method groups of half the size that `grpo` has. `grpo` also runs with that size, as a control.

    The first method's scores are the experiment's, and the others' are under `NAME_half`.
    """
    grpo_keys = ["learn.advantage=grpo"]

    def train(method: str, keys: list[str], group_size: int) -> list[RunDir]:
        return options.train(f"{name}/{method}-{group_size}", recipe, *keys, f"rollout.group_size={group_size}")

    grpo = train("grpo", grpo_keys, 8)
    halves = {
        f"{method}_half": _against_grpo(train(method, keys, 4), "after", grpo)
        for method, keys in (methods | {"grpo": grpo_keys}).items()
    }
    first = halves.pop(next(iter(halves)))
    return first | halves


def batch_td(options: Options) -> Result:
    """Compare the runs of `textworld`, half way through, with whole runs of the same recipe that use `grpo`."""
    grpo = _train_quests(options, "batch-td/grpo", "learn.advantage=grpo", "learn.max_minutes=40")
    return _against_grpo(_train_quests(options), f"at_step_{_HALF_WAY}", grpo)


def _against_grpo(runs: list[RunDir], tag: str, grpo: list[RunDir]) -> Result:
    over_grpo = compared([(run, "after") for run in grpo], [(run, tag) for run in runs])
    against = {f"half_minus_grpo{end}": over_grpo[f"gain{end}"] for end in ("", "_interval", "_interval_over_seeds")}
    return gain_over_sft(runs) | {"grpo": gain_over_sft(grpo), **against}


def mixed(options: Options) -> Result:
    return gain_over_sft(options.train("mixed", HERE / "learning_mixed.toml"))


def xquad(options: Options) -> Result:
    """Train `search` with three hits for each query, so that more answers can be found, and with more RL."""
    keys = [
        f"tasks.train={options.xquad}",
        "tools.search.top_k=3",
        "rollout.group_size=8",
        "rollout.temperature=1.0",
        "learn.advantage=grpo",
        "learn.steps=200",
        "learn.tasks_per_step=12",
        "learn.learning_rate=3e-4",
        "learn.demonstration_weight=1",
    ]
    return gain_over_sft(options.train("xquad", "search", *keys))


EXPERIMENTS: dict[str, Callable[[Options], Result]] = {
    "browser-rl": browser_rl,
    "textworld": textworld,
    "turn-credit": turn_credit,
    "simonsays": simonsays,
    "frozen-lake": frozen_lake,
    "higher-lower": higher_lower,
    "batch-td": batch_td,
    "xquad": xquad,
    "mixed": mixed,
    "offline": offline,
}
"""Each returns at least `sft`, `rl`, `gain` and `gain_interval`."""


def table_row(name: str, result: Result) -> str:
    scores = [f"{result[key]:.3f}" for key in ("sft", "rl", "gain")]
    interval = " to ".join(f"{end:.2f}" for end in result["gain_interval"])
    curve = ", ".join(f"{rate:.2f}" for rate in result.get("curve", ()))
    return f"| {' | '.join([name, *scores, interval, curve])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=EXPERIMENTS, help="Run this experiment. Repeatable.")
    parser.add_argument("--seeds", type=int, default=3, help="The number of seeds, counting from 0.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"), help="The folder for the runs.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="Override a recipe key.")
    xquad_file = HERE.parents[1] / "shared/data/search_qa/xquad.en.json"
    parser.add_argument("--xquad", type=Path, default=xquad_file, help="The English file of XQuAD.")
    given = parser.parse_args()
    if given.seeds < 1:
        parser.error("--seeds must be at least 1.")
    show_logs()
    options, results, errors = Options(given.out, given.seeds, given.set, given.xquad), {}, []
    table = sys.stderr if given.json else sys.stdout
    print(
        "| Experiment | SFT | RL | Gain | 95% interval | Training success |", "| --- " * 6 + "|", sep="\n", file=table
    )
    for name in given.only or EXPERIMENTS:
        try:
            results[name] = EXPERIMENTS[name](options)
        except (UserError, RunStopped) as error:  # One missing program should not cost the other experiments.
            errors.append(f"{name}: {error}")
        else:
            print(table_row(name, results[name]), file=table, flush=True)
    if given.json:
        print(json.dumps(results))
    sys.exit("\n".join(errors) or None)


if __name__ == "__main__":
    main()
