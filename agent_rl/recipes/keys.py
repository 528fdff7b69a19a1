"""A recipe as dotted keys, such as `learn.steps`."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from agent_rl.recipes.schema import Recipe

# These change how long or how comfortably a run goes, but not what it learns from. A section covers its keys.
_FREE_TO_CHANGE = (
    "engine.",
    "replay.",
    "learn.checkpoint_every",
    "learn.gradient_checkpointing",
    "learn.micro_batch_tokens",
    "learn.steps",
    "model.device",
    "reward.timeout_s",
    "rollout.concurrency",
    "tools.timeout_s",
)
_PASSWORD = re.compile(r"(://[^:/@]*:).*(?=@)|([?&]password=)[^&]*")


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) and value else {prefix + key: value}
    return flat


def as_table(recipe: Recipe) -> dict[str, Any]:
    """The recipe as it is saved, without the store's password."""
    table = recipe.model_dump(mode="json", exclude_none=True)
    if recipe.replay.store:
        table["replay"]["store"] = _PASSWORD.sub(lambda match: (match[1] or match[2]) + "***", recipe.replay.store)
    return table


def defining_keys(recipe: Recipe) -> dict[str, Any]:
    """The keys that make a run the run it is, where they differ from their defaults."""
    keys = flatten(recipe.model_dump(mode="json", exclude_defaults=True))
    return {key: value for key, value in keys.items() if value != {} and not f"{key}.".startswith(_FREE_TO_CHANGE)}


def fingerprint(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=4).hexdigest()
