"""Measures memory where nothing else has used any. Linux only."""

import multiprocessing
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

Result = TypeVar("Result")


def in_own_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def peak_mib() -> float:
    """This process's highest resident size. `ru_maxrss` would start from its parent's."""
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 1024


@contextmanager
def watching_family_mib() -> Iterator[list[float]]:
    """The resident size of this process and its descendants together, four times a second."""
    own, samples, stop = psutil.Process(), [0.0], threading.Event()

    def watch() -> None:
        while not stop.wait(0.25):
            with suppress(psutil.NoSuchProcess):
                family = [own, *own.children(recursive=True)]
                samples.append(sum(process.memory_info().rss for process in family) / 2**20)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        stop.set()
