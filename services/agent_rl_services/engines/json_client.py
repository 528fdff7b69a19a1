"""Sends JSON to one HTTP server, over as many connections as there are requests.

It uses aiohttp. httpx looks over its whole pool for every request, which costs more than all the rest of a turn.
"""

import json
import os
import re
import ssl
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import httpx
from pydantic_core import to_json

from agent_rl_proto.errors import UserError, describe
from agent_rl_proto.listening import is_loopback

_LOGIN = re.compile(r"://[^\s/]*@")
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
        self._proxy = proxy_for(url)
        self._tls = _tls_context() if url.startswith("https") else None
        self._session: aiohttp.ClientSession | None = None

    async def send(self, method: str, route: str, body: Any = None, *, timeout_s: float | None = None) -> Any:
        """The answer's JSON, or its text if that is not JSON."""
        self._session = self._session or self._new_session()  # It belongs to an event loop, so it is made late.
        timeout = aiohttp.ClientTimeout(total=timeout_s or self._timeout_s, sock_connect=_CONNECT_S)
        # Among the session's own headers, the key would be shown to a proxy too.
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else None
        try:
            async with self._session.request(
                method, self._url + route, json=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                status, answer = response.status, _parsed(await response.read())
        except aiohttp.ClientError as error:
            raise Unreachable(self._without_secrets(describe(error))) from None
        except TimeoutError:
            raise Unreachable(f"no answer in {timeout.total:g} s") from None
        if status >= 300:
            raise Refused(route, status, self._without_secrets(_complaint(answer))[:500])
        return answer

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    def _new_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S, ssl=self._tls or True),
            proxy=self._proxy,
            json_serialize=lambda body: to_json(body).decode(),  # Several times as fast on a list of ids.
        )

    def _without_secrets(self, text: str) -> str:
        """Some servers repeat the key, and aiohttp repeats a proxy's address."""
        return _LOGIN.sub("://", text.replace(self._key, "***") if self._key else text)


def proxy_for(url: str) -> str | None:
    """The one that the environment names. None can reach this machine's loopback."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    host, proxy = parts.hostname or "", proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or is_loopback(host) or any(map(urllib.request.proxy_bypass, (host, parts.netloc))):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise UserError(f"The proxy for {url} is not an HTTP proxy. Name another, or list {host} in $no_proxy.")
    return proxy


def _tls_context() -> ssl.SSLContext:
    """Unlike Python's default, httpx's finds authorities on a Mac too."""
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise UserError(f"The certificates in $SSL_CERT_FILE cannot be read ({describe(error)}).") from None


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
