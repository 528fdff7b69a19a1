"""Whether stored episodes may stand in for those that a recipe would play now."""

import hashlib
from pathlib import Path

from agent_rl.recipes.keys import defining_keys, fingerprint
from agent_rl.runs.setup import Setup
from agent_rl_proto.json_form import task_to_json
from agent_rl_proto.user_code import names_function


def tasks_fingerprint(setup: Setup) -> str:
    return fingerprint([[task_to_json(task) for task in tasks] for tasks in (setup.train_tasks, setup.eval_tasks)])


def files_fingerprint(setup: Setup) -> str:
    """Of the reward and tool files, the corpus, and a model in a folder."""
    recipe = setup.recipe
    paths = [Path(name.rpartition(":")[0]) for name in recipe.reward.use if names_function(name)]
    paths += [Path(name) for name in recipe.tools.use if name.endswith(".py")]
    paths += [setup.corpus] if setup.corpus else []
    # Weights are too big to read for this.
    weights = [file.stat() for file in sorted(Path(recipe.model.name).glob("*.safetensors"))]
    return fingerprint([*map(_digest, paths), *([file.st_size, file.st_mtime_ns] for file in weights)])


def collection_fingerprint(setup: Setup) -> str:
    """Of all that decides what `rollout` collects."""
    keys = {key: value for key, value in defining_keys(setup.recipe).items() if not key.startswith(("learn.", "eval."))}
    return fingerprint([keys, tasks_fingerprint(setup), files_fingerprint(setup)])


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
