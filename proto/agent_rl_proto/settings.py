"""The base of every section of a recipe."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()


Names = Annotated[list[str], BeforeValidator(_as_list)]
"""A list of strings, for which a single string may stand."""

FilePath = Annotated[Path, AfterValidator(_absolute)]
