"""The embedded server's process: `python -m agent_rl_tools SETTINGS_JSON REPORT_FD`.

It writes `{"address": ...}` or `{"error": ...}` on one line to REPORT_FD, and lives until its standard input closes.
"""

import asyncio
import fcntl
import json
import os
import signal
import sys
import threading
from typing import TextIO

from agent_rl_proto.errors import UserError
from agent_rl_tools.function_tool import FunctionTool
from agent_rl_tools.loading import load_tools
from agent_rl_tools.server import serve_tools
from agent_rl_tools.settings import ToolSettings


def main() -> None:
    _die_with_parent()
    settings, report_fd = ToolSettings.model_validate_json(sys.argv[1]), int(sys.argv[2])
    # A tool file may parse the command line or start programs as it loads, and ours are none of its business.
    del sys.argv[1:]
    os.set_inheritable(report_fd, False)
    with os.fdopen(report_fd, "w") as report:
        try:
            tools = load_tools(settings)
        except UserError as error:
            print(json.dumps({"error": str(error)}), file=report)
        else:
            asyncio.run(_serve(tools, report))


async def _serve(tools: list[FunctionTool], report: TextIO) -> None:
    async with serve_tools(tools) as address:
        print(json.dumps({"address": address}), file=report, flush=True)
        await asyncio.Event().wait()


def _die_with_parent() -> None:
    """End this process, and any that its tools start, when the parent's end of standard input closes."""
    lifeline = os.dup(0)
    # A tool that reads standard input gets end-of-file, rather than waiting for ever.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    # That thread cannot run while a tool holds the interpreter lock, as in 9**9**9. On Linux, SIGIO kills without it.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


if __name__ == "__main__":
    main()
