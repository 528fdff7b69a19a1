"""Sends JSON to one HTTP server, over as many connections as there are requests.

It uses aiohttp. httpx looks over its whole pool for every request, which costs more than all the rest of a turn.
"""

import functools
import json
import os
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import httpx
from pydantic_core import to_json

from agent_rl_proto.errors import UserError, describe
from agent_rl_proto.listening import is_loopback

_CONNECT_S = 10.0
_IDLE_S = 2.0
"""Servers close idle connections after about five seconds, and a request sent at that moment is lost."""


class Unreachable(Exception):
    """The server gave no answer."""


class Refused(Exception):
    def __init__(self, route: str, status: int, message: str) -> None:
        super().__init__(f"{route} gave {status}: {message}")
        self.status = status
        self.message = message


class JsonClient:
    def __init__(self, url: str, api_key_env: str, timeout_s: float) -> None:
        """It sends the key in the named environment variable, if there is one."""
        self._url = url
        self._timeout_s = timeout_s
        self._key = os.environ.get(api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"${api_key_env} must hold a key on one line, in ASCII.")

    async def send(self, method: str, route: str, body: Any = None, *, timeout_s: float | None = None) -> Any:
        """The answer's JSON, or its text if that is not JSON."""
        timeout = aiohttp.ClientTimeout(total=timeout_s or self._timeout_s, sock_connect=_CONNECT_S)
        try:
            async with self._session.request(
                method, self._url + route, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                status, answer = response.status, _parsed(await response.read())
        except aiohttp.ClientError as error:
            raise Unreachable(self._without_key(describe(error))) from None
        except TimeoutError:
            raise Unreachable(f"no answer in {timeout.total:g} s") from None
        if status >= 300:
            raise Refused(route, status, self._without_key(_complaint(answer))[:500])
        return answer

    async def aclose(self) -> None:
        if session := vars(self).pop("_session", None):
            await session.close()

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made on first use, since it belongs to an event loop."""
        # Unlike Python's default, this finds authorities on a Mac too.
        tls = httpx.create_ssl_context() if self._url.startswith("https") else True
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S, ssl=tls),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            proxy=proxy_for(self._url),
            json_serialize=lambda body: to_json(body).decode(),  # Several times as fast on a list of ids.
        )

    def _without_key(self, text: str) -> str:
        """Some servers repeat it."""
        return text.replace(self._key, "***") if self._key else text


def proxy_for(url: str) -> str | None:
    """The one that the environment names. None can reach this machine's loopback."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return content.decode(errors="replace")


def _complaint(answer: Any) -> str:
    match answer:
        case {"error": {"message": message}} | {"error": str(message)} | str(message):
            return str(message)
    return json.dumps(answer, ensure_ascii=False)
