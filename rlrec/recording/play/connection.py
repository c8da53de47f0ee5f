"""The connection to the page in which a person plays."""

import asyncio
import contextlib
import json
import queue
import sys

from aiohttp import WSMsgType, web

from rlrec.base.types import JsonObject
from rlrec.options.run import Address
from rlrec.web.server import Server

_REPLACED = 4000
"""The code with which a socket closes once another page has taken over. The page knows it."""
_MAX_MESSAGE_BYTES, _HEARTBEAT_SECONDS, _SECONDS_FOR_LAST_WORDS = 1 << 12, 5, 2


class Connection:
    """Shows the latest state and picture to whichever page connected last, and hears from it.

    The server's thread owns the socket. The step loop's thread never waits for the network.
    """

    def __init__(self, address: Address) -> None:
        self._inbox: queue.SimpleQueue[JsonObject] = queue.SimpleQueue()
        self._latest: tuple[JsonObject, bytes] = {"phase": "starting"}, b""
        self._changed = asyncio.Event()
        self._socket: web.WebSocketResponse | None = None
        routes = [web.get("/api/session", self._session), web.get("/api/play", self._play)]
        self._server = Server(routes, address.host, address.port)
        print(
            f"{self._server.advice}\nTo play, open:\n{self._server.url}",
            file=sys.stderr,
            flush=True,
        )

    def show(self, state: JsonObject, picture: bytes | None = None) -> None:
        """Replaces what the page shows. A page that lags gets only the newest."""
        self._latest = state, picture or self._latest[1]
        self._server.loop.call_soon_threadsafe(self._changed.set)

    @property
    def has_messages(self) -> bool:
        return not self._inbox.empty()

    def receive(self) -> JsonObject:
        """Waits for the page's next message, for as long as that takes."""
        while True:
            with contextlib.suppress(queue.Empty):  # on Windows, Ctrl-C cannot end a wait
                return self._inbox.get(timeout=0.2)

    def close(self, last_state: JsonObject) -> None:
        self._server.call(self._say_goodbye(last_state))
        self._server.close()

    async def _say_goodbye(self, state: JsonObject) -> None:
        if self._socket is not None:
            with contextlib.suppress(ConnectionError, TimeoutError):
                async with asyncio.timeout(_SECONDS_FOR_LAST_WORDS):
                    await self._socket.send_json(state)
                    await self._socket.close()

    async def _session(self, request: web.Request) -> web.Response:
        return web.json_response({"mode": "play"})

    async def _play(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(
            heartbeat=_HEARTBEAT_SECONDS, max_msg_size=_MAX_MESSAGE_BYTES, compress=False
        )
        await socket.prepare(request)
        earlier, self._socket = self._socket, socket
        sender = asyncio.create_task(self._send_changes(socket))
        farewell = None if earlier is None else asyncio.create_task(earlier.close(code=_REPLACED))
        try:
            async for message in socket:
                if message.type is WSMsgType.TEXT and socket is self._socket:
                    self._inbox.put(json.loads(message.data))
        finally:
            for task in filter(None, (sender, farewell)):
                task.cancel()
        return socket

    async def _send_changes(self, socket: web.WebSocketResponse) -> None:
        sent_state, sent_picture = None, b""
        with contextlib.suppress(ConnectionError):
            while socket is self._socket:
                self._changed.clear()
                state, picture = self._latest
                if picture is not sent_picture:
                    await socket.send_bytes(sent_picture := picture)
                if state is not sent_state:
                    await socket.send_json(sent_state := state)
                await self._changed.wait()
