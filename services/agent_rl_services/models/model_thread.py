"""The thread on which models run, away from the event loop."""

import asyncio
import ctypes
import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


class ModelThread:
    """Runs jobs one at a time, in order. A job that has started always finishes, even if its caller is cancelled.

    The engine and the learner share it: each thread that calls torch gets its own pool of CPU workers,
    and two pools slow each other down.
    """

    def __init__(self) -> None:
        _keep_freed_memory()
        # Read when torch loads. By default an idle worker spins for milliseconds, and beside another busy
        # program that makes every operation wait for the scheduler.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="model")

    async def run(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self._executor.submit(job, *args, **kwargs))

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


def _keep_freed_memory() -> None:
    """By default glibc returns each big tensor to the system, and pays in page faults for the next one."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)
