"""Serves the built-in tools and the user's files from a child process, so that they cannot stall or crash ours."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from agent_rl_proto.errors import UserError
from agent_rl_tools.connection import Connection, ConnectionLost
from agent_rl_tools.errors import ToolUnavailable
from agent_rl_tools.settings import ToolSettings
from agent_rl_tools.threads import in_own_thread

_STANDARD_ERROR = 2


class EmbeddedServer:
    """A transport to the child. If the child dies, the next request starts another."""

    def __init__(self, settings: ToolSettings) -> None:
        self._settings = settings
        self._directory = Path.cwd()
        self._running: tuple[_Child, Connection] | None = None
        self._changing = asyncio.Lock()
        self._closed = False

    async def start(self) -> tuple["_Child", Connection]:
        """Start the child unless it is running. Raises UserError if it cannot load the tools."""
        async with self._changing:
            if self._closed:
                raise ToolUnavailable("the toolbox is closed")
            if self._running is None or self._running[0].has_ended():
                await self._stop()
                child = _Child(self._settings, self._directory)
                self._running = child, Connection(await child.address(), self._settings.timeout_s)
            return self._running

    async def send(self, method: str, request: Message) -> Any:
        try:
            child, connection = await self.start()
        except UserError as error:
            raise ToolUnavailable(f"the tool process could not be restarted: {error}") from error
        try:
            return await connection.send(method, request)
        except ConnectionLost:
            # A dying process drops its sockets first. Seeing it out keeps the next request from being sent to it.
            raise ToolUnavailable(f"the tool process {child.end()}") from None

    async def close(self) -> None:
        self._closed = True
        async with self._changing:
            await self._stop()

    async def _stop(self) -> None:
        if self._running is not None:
            (child, connection), self._running = self._running, None
            child.end()
            # Requests in flight are about to fail by themselves. Without a grace their callers would be cancelled.
            await connection.close(grace_s=self._settings.timeout_s)


class _Child:
    def __init__(self, settings: ToolSettings, directory: Path) -> None:
        reading_end, writing_end = os.pipe()
        self._report = os.fdopen(reading_end)
        try:
            self._process = subprocess.Popen(
                # -P keeps the working directory off the import path; -u keeps prints from being lost to a kill.
                [sys.executable, "-P", "-u", "-m", "agent_rl_tools", settings.model_dump_json(), str(writing_end)],
                cwd=directory,
                stdin=subprocess.PIPE,
                stdout=_STANDARD_ERROR,
                pass_fds=[writing_end],
                # Ctrl-C is for the parent, which may still need the tools while it winds down.
                start_new_session=True,
            )
        finally:
            os.close(writing_end)

    async def address(self) -> str:
        """Wait until the child serves. If it never does, it is ended."""
        try:
            report: dict[str, str] = json.loads(await in_own_thread(self._read_report) or "{}")
            if "address" not in report:
                raise UserError(report.get("error") or f"The tool process {self.end()} while loading the tools.")
        except BaseException:
            self.end()
            raise
        return report["address"]

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def end(self) -> str:
        """Kill the child and whatever it started, unless that is done, and say how the child ended."""
        lifeline = self._process.stdin
        if lifeline is not None and not lifeline.closed:
            # With nothing left to kill, Linux raises the first and macOS the second.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            lifeline.close()
        status = self._process.wait()
        return f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"

    def _read_report(self) -> str:
        with self._report:
            return self._report.readline()
