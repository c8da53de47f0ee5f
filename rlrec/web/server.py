"""The server of the page. It answers only requests that come from the page at its own address."""

import asyncio
import errno
import hmac
import ipaddress
import secrets
import socket
import threading
from collections.abc import Coroutine, Iterable
from pathlib import Path
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from rlrec.base.errors import RlrecError, describe_error
from rlrec.options.run import DEFAULT_PORT

Result = TypeVar("Result")
LOOPBACK = "127.0.0.1"
_PAGE = Path(__file__).with_name("page")
# Windows takes a file's type from the registry, where scripts are often plain text.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Server:
    """Serves the page and `routes` from a thread of its own, at `url`, until it is closed.

    The token is the first part of every path. A cookie would also go to other ports of the host.
    """

    def __init__(self, routes: Iterable[web.RouteDef], host: str | None, port: int | None) -> None:
        self._host, self._token = host or LOOPBACK, secrets.token_urlsafe(24)
        listener = _listen(self._host, port)
        address, self.port = listener.getsockname()[:2]
        self.is_local = ipaddress.ip_address(address).is_loopback
        is_any = ipaddress.ip_address(address).is_unspecified
        name = socket.gethostname() if is_any else self._host
        self.url = f"http://{f'[{name}]' if ':' in name else name}:{self.port}/{self._token}/"
        self._names = {"localhost", self._host.lower(), name.lower()}
        self._names |= {socket.getfqdn().lower()} if is_any else set()

        app = web.Application(middlewares=[self._guarded, _with_errors_as_json])
        files = [
            web.get(f"/{file.name}", _file) for file in _PAGE.iterdir() if file.suffix in _TYPES
        ]
        for route in (web.get("/", _file), *files, *routes):
            app.router.add_route(route.method, f"/{{token}}{route.path}", route.handler)
        app.on_response_prepare.append(_add_headers)
        self._runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=0.5, handler_cancellation=True
        )
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="rlrec-web", daemon=True)
        self._thread.start()
        self.call(self._start(listener))

    async def _start(self, listener: socket.socket) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()

    def call(self, coroutine: Coroutine[object, object, Result]) -> Result:
        """Runs a coroutine in the server's thread, and returns its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    @property
    def advice(self) -> str:
        """A sentence on who can reach the address, and how."""
        if not self.is_local:
            return "Anyone who has this address can use the page, and it is not encrypted."
        forward = f"{self.port}:localhost:{self.port}"
        return f"From another machine, first run there: ssh -L {forward} {socket.gethostname()}"

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuses a request that lacks the token, or that another site's page has sent."""
        origin = request.headers.get("Origin")
        if not self._is_own(request.host) or (
            origin and origin.partition("://")[2] != request.host
        ):
            raise web.HTTPForbidden(text="Open the address that rlrec printed, or localhost.")
        token, slash, _ = request.raw_path[1:].partition("/")
        if not hmac.compare_digest(token.encode(errors="replace"), self._token.encode()):
            raise web.HTTPForbidden(
                text="Open the whole address that rlrec printed. It changes with each start."
            )
        if not slash:
            raise web.HTTPFound(f"/{self._token}/")
        return await handler(request)

    def _is_own(self, host: str) -> bool:
        """Returns whether a Host header names this machine. A tunnel may change the port."""
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        try:
            return ipaddress.ip_address(name).is_loopback or not self.is_local
        except ValueError:  # another site's name can be made to point here
            return name.lower() in self._names

    def close(self) -> None:
        if not self.loop.is_closed():
            self.call(self._runner.cleanup())
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()


def _listen(host: str, port: int | None) -> socket.socket:
    """Opens the port, or without one the default port or else any that is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except (OSError, TypeError) as error:
        is_taken = getattr(error, "errno", None) == errno.EADDRINUSE
        if is_taken and port is None:
            return _listen(host, 0)
        reason = "it is in use" if is_taken else describe_error(error)
        raise RlrecError(
            f"Cannot listen on port {port or DEFAULT_PORT} of {host}: {reason}. Check --host and "
            "--port, or leave them out."
        ) from error


async def _file(request: web.Request) -> web.Response:
    file = _PAGE / (request.path.rpartition("/")[2] or "index.html")
    return web.Response(body=file.read_bytes(), content_type=_TYPES[file.suffix], charset="utf-8")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


@web.middleware
async def _with_errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turns an error into a message that the page can show."""
    try:
        return await handler(request)
    except web.HTTPException:
        raise
    except Exception as error:
        status = 400 if isinstance(error, RlrecError | ValueError) else 500
        return web.json_response({"error": describe_error(error)}, status=status)
