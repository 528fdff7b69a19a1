"""Reads users' JSON and JSON Lines files, naming the place of any fault."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent_rl_proto.errors import UserError

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_VALUE_START = re.compile(r"[^\s\ufeff]")


def read_text(path: Path) -> str:
    """A file's text: UTF-8, or whatever its byte-order mark says."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise UserError(f"{path}: no such file.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    encoding = next((name for marks, name in _ENCODINGS if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not {encoding.upper()} text. Save the file as UTF-8.") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record of a JSON or JSON Lines file, with its place for messages. A top-level array holds records."""
    text = read_text(path)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, position = 1, 0
    while start := _VALUE_START.search(text, position):
        line += text.count("\n", position, start.start())
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            # A record that is cut short is only noticed on the next line, so name both.
            found = f"line {error.lineno}, " if error.lineno != line else ""
            raise UserError(
                f"{path}, line {line}: not valid JSON ({error.msg}: {found}column {error.colno})."
            ) from None
        except RecursionError:
            raise UserError(f"{path}, line {line}: nested too deeply.") from None
        except ValueError as error:
            raise UserError(f"{path}, line {line}: {error}.") from None
        if isinstance(value, list):
            yield from ((f"{path}, line {line}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", start.start(), position)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise ValueError(f"the key '{key}' appears twice, with different values")
    return record
