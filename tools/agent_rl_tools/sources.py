"""What the entries of `tools.use` mean."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from agent_rl_proto.errors import UserError, suggest

SEARCH = "search"
_SCHEME = "grpc://"
_ADDRESS = re.compile(r"([^\s/]+:\d+)/?")


@dataclass(frozen=True)
class Sources:
    local: list[str]
    """Built-in names and Python files, which we serve ourselves."""
    addresses: list[str]
    """The `host:port` of each service that is already running."""


def sort_sources(use: Iterable[str]) -> Sources:
    sources = Sources([], [])
    for entry in dict.fromkeys(use):
        if entry.startswith(_SCHEME):
            address = _ADDRESS.fullmatch(entry.removeprefix(_SCHEME))
            if address is None:
                raise UserError(f"tools.use: '{entry}' must have the form {_SCHEME}host:port.")
            sources.addresses.append(address[1])
        elif entry == SEARCH or entry.endswith(".py"):
            sources.local.append(entry)
        else:
            raise UserError(
                f"tools.use: '{entry}' is not a built-in tool ({SEARCH}), a .py file or a {_SCHEME}host:port address."
                + suggest(entry, [SEARCH])
            )
    return sources


def refuse_repeated_names(names_and_sources: Iterable[tuple[str, str]]) -> None:
    seen: dict[str, str] = {}
    for name, source in names_and_sources:
        if name in seen:
            raise UserError(f"Two tools are named '{name}': one from {seen[name]} and one from {source}.")
        seen[name] = source
