"""Loads a recipe, applies overrides to it, and reports its errors by key."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from agent_rl.recipes.keys import (
    MASK,
    TASK_KEYS,
    all_keys,
    defining_keys,
    fingerprint,
    flatten,
    general_key,
    references_in,
)
from agent_rl.recipes.learn_settings import LearnSettings
from agent_rl.recipes.python_values import with_references
from agent_rl.recipes.schema import Recipe
from agent_rl.recipes.standard_defaults import with_standard_defaults
from agent_rl.tasks.lists import find_saved_lists
from agent_rl.tasks.settings import ENCYCLOPEDIA
from agent_rl_proto.errors import UserError, suggest
from agent_rl_proto.readers.files import read_text
from agent_rl_proto.settings import Mark
from agent_rl_proto.utils import live_objects
from agent_rl_proto.utils.user_code import names_function
from agent_rl_tools.mcp.entries import MCP_PREFIX, with_absolute_paths

_HERE = Path(__file__).parent
_BUILT_IN = {path.stem: path for path in sorted(_HERE.glob("*.toml")) if path.stem != "encyclopedia"}
_SCHEME = re.compile(r"[a-z]+:")
_DISTORTS_SAMPLING = ("top_p", "top_k", "min_p", "repetition_penalty")
_OLD_DEFAULTS = (
    ("reward.judge.api_key_env", "OPENAI_API_KEY"),
    ("user.api_key_env", "OPENAI_API_KEY"),
    ("agent.error_reward", 0.0),
)

NO_DEFAULT_API_KEYS = "recipe_has_no_default_api_keys"
"""The entry of `run.json` that marks every `api_key_env` in the run's `recipe.toml` as the user's own choice."""

Keys = dict[str, Any]
RecipeSource = str | Path | Mapping[str, Any]
"""A built-in recipe's name, a TOML file, or a dict of the same shape with nested or dotted keys."""


def load_recipe(source: RecipeSource, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load and validate a recipe.

    Paths in a user's recipe file are relative to that file. All others are relative to the working directory.
    """
    source, changes = resolve_python_values(source, overrides)
    changes = _with_absolute_paths(changes, Path.cwd())
    recipe, name = (source, "The recipe") if isinstance(source, Mapping) else (_find(source), str(source))
    own = _read(recipe, changes)
    keys = own | changes
    has_environments = any(key.startswith("environments.") for key in keys)
    if keys.get("tasks.train", ENCYCLOPEDIA) == ENCYCLOPEDIA and not has_environments:
        defaults = _read(_BUILT_IN["search"], changes) | _read(_HERE / "encyclopedia.toml", changes)
        keys = defaults | _read(recipe, changes, without="search") | changes
    keys = with_standard_defaults(keys)
    # TOML has no null, so an empty string unsets a key that a base recipe set.
    optional = {key for key, field, _ in all_keys() if field.default is None}
    keys = {
        key: value
        for key, value in keys.items()
        if value != "" or general_key(key) not in optional or key.startswith("environments.")
    }
    _check_no_masked_tools(keys, name)
    section = ""
    try:
        loaded = Recipe.model_validate(nest(keys))
        for environment in loaded.environments:
            section = f"environments.{environment}."
            _check_environment(loaded, environment)
        return loaded
    except ValidationError as error:
        problems = [_explain(problem, keys, section) for problem in error.errors()]
        in_file = own.keys() - changes.keys() if isinstance(recipe, Path) else set()
        lines = [f"{name}: {text}" if key in in_file else text for key, text in problems]
        raise UserError("\n".join(lines)) from None


def resolve_python_values(source: RecipeSource, overrides: Mapping[str, Any] | None) -> tuple[RecipeSource, Keys]:
    """Return the recipe and its overrides with references in place of their functions and task lists.

    `load_recipe` does this itself. Call it first to load a recipe several times, since an iterator is read only once.
    """
    if not isinstance(source, str | os.PathLike | Mapping):
        raise UserError(f"A recipe must be a built-in name, a TOML file or a dict, not a {type(source).__name__}.")
    if not isinstance(overrides or {}, Mapping):
        raise UserError(f"overrides must be a dict, such as {{'learn.steps': 10}}, not a {type(overrides).__name__}.")
    own, changes = with_references(source if isinstance(source, Mapping) else {}, overrides or {})
    return own if isinstance(source, Mapping) else source, changes


def parse_overrides(assignments: Iterable[str]) -> Keys:
    """Parse `key=value` pairs. Each value is TOML, except that plain words need no quotes."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise UserError(f"--set {assignment}: write section.key=value, such as learn.steps=10.")
        overrides[key.strip()] = _parse_value(text.strip())
    return overrides


def default_folder(source: RecipeSource, recipe: Recipe) -> Path:
    """Return `runs/<recipe>`, with a suffix if overrides change the run, so that only the same command resumes it.

    A dict has no name, so its folder is `runs/recipe-<suffix>`. Functions and task lists have no path that tells them
    apart, so their digests go into the suffix.
    """
    keys = defining_keys(recipe)
    if references := references_in(recipe):
        keys["digests"] = [
            live_objects.digest_in(one) if live_objects.is_reference(one) else one for _, one in references
        ]
    if isinstance(source, Mapping):
        return Path("runs", f"recipe-{fingerprint(keys)}")
    name = Path(source).stem
    try:
        is_plain = keys == defining_keys(load_recipe(source))
    except UserError:
        is_plain = False
    return Path("runs", name if is_plain else f"{name}-{fingerprint(keys)}")


def _without_replaced_params(keys: Keys, changes: Keys) -> Keys:
    """Drop a built-in recipe's parameters for its advantage or sampler, if `changes` replace that method."""
    for slot in ("advantage", "sampler"):
        own = keys.get(f"learn.{slot}", getattr(LearnSettings(), slot))
        if changes.get(f"learn.{slot}", own) != own:
            keys = {key: value for key, value in keys.items() if not key.startswith(f"learn.{slot}_params.")}
    return keys


def _check_environment(recipe: Recipe, name: str) -> None:
    own = recipe.for_environment(name)
    if own.tasks.train == ENCYCLOPEDIA and not recipe.environments[name].tasks.get("train"):
        raise UserError(f"environments.{name} has no tasks: set environments.{name}.tasks.train.")
    for key in ("max_context_tokens", "max_images"):  # The inference server is started with the top-level limits.
        if (limit := getattr(recipe.rollout, key)) and (getattr(own.rollout, key) or limit + 1) > limit:
            raise UserError(
                f"environments.{name}.rollout.{key} is above rollout.{key} = {limit}, which limits the whole run."
            )


def _check_no_masked_tools(keys: Keys, source: str) -> None:
    """Raise UserError for a saved recipe with an MCP server whose API key was masked when it was saved."""
    for key, entries in keys.items():
        if general_key(key) in ("tools.use", "tools.services.NAME.use") and MASK in str(entries):
            raise UserError(
                f"{source}: {key} has {MASK} where a password or key was left out of the saved recipe. "
                f"Give it again with --set {key}=..., or use the recipe that the run was started with."
            )


def _find(source: str | Path) -> Path:
    path = _BUILT_IN.get(source, Path(source)) if isinstance(source, str) else source
    if not os.path.isfile(os.path.expanduser(path)):  # noqa: PTH111, PTH113 - Path's raise for some names.
        built_in = ", ".join(_BUILT_IN)
        raise UserError(f"'{source}' is not a file or a built-in recipe ({built_in}).{suggest(str(source), _BUILT_IN)}")
    return path.expanduser().absolute()


def _read(
    recipe: Path | Mapping[str, Any], changes: Keys, extended_by: tuple[Path, ...] = (), without: str = ""
) -> Keys:
    """Read a recipe's keys on top of those of the recipes that it `extends`, except the built-in `without`.

    `changes` are the keys that will override the result.
    """
    if isinstance(recipe, Mapping):
        keys, name, folder = dict(recipe), "The recipe", Path.cwd()
    elif recipe == _BUILT_IN.get(without):
        return {}
    elif recipe.resolve() in extended_by:
        raise UserError(f"{recipe} extends itself.")
    else:
        keys, name, folder = _read_file(recipe), str(recipe), recipe.parent
        extended_by = (*extended_by, recipe.resolve())
    bases = keys.pop("extends", [])
    bases = [bases] if isinstance(bases, str | Path) else bases
    if not isinstance(bases, list | tuple) or not all(isinstance(base, str | Path) for base in bases):
        raise UserError(f"{name}: 'extends' must be the name or the file of a recipe, or a list of them.")
    is_built_in = recipe in _BUILT_IN.values()
    keys = _with_absolute_paths(keys, Path.cwd() if is_built_in else folder)
    if is_built_in:
        keys = _without_replaced_params(keys, changes)
    for base in map(str, reversed(bases)):
        _check_no_null(f"{name}: extends", base)
        parent = _BUILT_IN.get(base) or folder / os.path.expanduser(base)  # noqa: PTH111
        if not os.path.isfile(parent):  # noqa: PTH113 - Path's raises for a name that is too long.
            raise UserError(
                f"{name} extends '{base}', which is not a file or a built-in recipe.{suggest(base, _BUILT_IN)}"
            )
        keys = _read(parent, keys | changes, extended_by, without) | keys
    return keys


def _read_file(path: Path) -> Keys:
    try:
        keys = flatten(tomllib.loads(read_text(path)))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None
    if _has_old_defaults(path):
        keys = {key: value for key, value in keys.items() if (key, value) not in _OLD_DEFAULTS}
    find_saved_lists([value for key, value in keys.items() if general_key(key) in TASK_KEYS], path.parent)
    return keys


def _has_old_defaults(path: Path) -> bool:
    """Return whether an earlier release saved this recipe. It wrote out defaults that have since been fixed."""
    with suppress(OSError, ValueError, TypeError):
        saved = json.loads(path.with_name("run.json").read_bytes())
        return path.name == "recipe.toml" and "run_id" in saved and NO_DEFAULT_API_KEYS not in saved
    return False


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except RecursionError:
        raise UserError(f"--set: {text[:20]}... is nested too deeply.") from None
    except ValueError:
        if text.startswith("[") and text.endswith("]"):  # The shell has removed the quotes inside this list.
            return [_parse_value(item.strip()) for item in text[1:-1].split(",")]
        return text


def _with_absolute_paths(keys: Keys, base: Path) -> Keys:
    def resolve(key: str, value: Any, default: Any, marks: set[Mark]) -> Any:
        if isinstance(value, list | tuple):
            return [resolve(key, item, default, marks) for item in value]
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        _check_no_null(key, value)
        if Mark.CODE in marks and isinstance(value, str) and value.startswith(MCP_PREFIX):
            return with_absolute_paths(value, base)
        if not isinstance(value, str) or not value or "://" in value:
            return value
        path = os.path.normpath(base / os.path.expanduser(value))  # noqa: PTH111 - Path's raises on an unknown user.
        is_path = (
            (Mark.PATH in marks and default not in (value, [value]))
            or (Mark.CODE in marks and (value.endswith(".py") or names_function(value)) and not _SCHEME.match(value))
            or (Mark.NAME_OR_PATH in marks and (value.startswith((".", "~")) or os.path.exists(path)))  # noqa: PTH110
        )
        return path if is_path else value

    known = {key: (field.default, marks) for key, field, marks in all_keys() if marks - {Mark.FREE}}
    paths = {
        key: resolve(key, value, *known[general])
        for key, value in keys.items()
        if (general := general_key(key)) in known
    }
    return keys | paths


def _check_no_null(key: str, value: object) -> None:
    if isinstance(value, str) and "\0" in value:
        raise UserError(f"{key} has a null character, which no path, name or command can have.")


def nest(keys: Keys) -> Keys:
    """Convert dotted keys to nested tables."""
    root: Keys = {}
    for key, value in keys.items():
        *sections, name = key.split(".")
        table = root
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise UserError(f"{key}: '{section}' is given both a value and keys of its own.")
        if value == {}:
            table.setdefault(name, {})
        else:
            table[name] = value
    return root


def _explain(problem: ErrorDetails, keys: Keys, section: str) -> tuple[str, str]:
    """Return the key that a validation error is about, and a message for the user.

    `section` is the prefix of the environment that was being validated, if one was.
    """
    key = section + ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return key, f"{key} is required."
    if problem["type"] == "value_error":
        cause = problem["ctx"]["error"]  # The value is not repeated, since it may be a whole section or a secret.
        is_whole_section = isinstance(problem["input"], dict) and not key.startswith("environments.")
        return key, f"{cause}." if is_whole_section else f"{key.removesuffix('.')}: {cause}."
    if problem["type"] != "extra_forbidden":
        return key, f"{key} = {problem['input']!r}: {problem['msg']}."
    key = next((given for given in keys if given.startswith(f"{key}.")), key)
    name = key.rpartition(".")[2]
    if general_key(key).startswith("rollout.") and name in _DISTORTS_SAMPLING:
        return key, f"{key} is not supported: the sampling distribution would differ from the policy that is trained."
    known = [other for other, _, _ in all_keys()]
    same_name = [other for other in known if other.rpartition(".")[2] == name]
    nearest = difflib.get_close_matches(general_key(key), same_name or known, n=1, cutoff=0)[0]
    return key, f"Unknown key '{key}'. Did you mean '{section}{nearest}'?"
