"""Keeps two processes from working on one run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from agent_rl_proto.errors import UserError


@contextmanager
def exclusively(lock_file: Path, if_taken: str) -> Iterator[None]:
    """The system frees the lock when its process dies."""
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_file, thread_local=False).acquire(blocking=False)
    except Timeout:
        raise UserError(if_taken) from None
    except OSError as error:
        raise UserError(f"{lock_file.parent} cannot be used as a folder: {error.strerror}.") from None
    with lock:
        yield
