"""The socket, and uvicorn on it."""

import asyncio
import ipaddress
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from lamina.errors import UsageError
from lamina.server import limits

SEND_BUFFER_BYTES = 2**16  # The system would take megabytes for a client that has stopped reading, and hide that.
KEEP_ALIVE_SECONDS = 75  # Longer than clients and proxies keep theirs, or a request could meet a closing connection.


class Listener:
    """It takes the port at once, so that one in use is refused before a model loads. It listens only in `serve`."""

    def __init__(self, host: str, port: int) -> None:
        self._wanted = f"{host} port {port}"
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with self._refusing():
            # asyncio turns Nagle's delay off only where the socket names its protocol.
            self._socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
            self._socket.bind((host.strip("[]"), port))
        address, port, *_ = self._socket.getsockname()
        self.is_loopback = ipaddress.ip_address(address).is_loopback
        self.url = f"http://[{address}]:{port}" if family == socket.AF_INET6 else f"http://{address}:{port}"

    def serve(self, app: ASGIApp, on_ready: Callable[[], None], stop: threading.Event) -> None:
        """Until a signal comes or `stop` is set, and the running answers have finished."""
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            lifespan="off",
            loop="asyncio",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            proxy_headers=False,
            server_header=False,
            access_log=False,  # A client may put anything in a URL.
            log_config=None,
            log_level="error",
        )
        with self._socket:
            with self._refusing():
                self._socket.listen(config.backlog)
            _Server(config, on_ready, stop).run([self._socket])

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, TypeError) as error:  # The second is for a name that cannot be encoded.
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"cannot listen on {self._wanted} ({cause}); choose another --host or --port") from None


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_ready: Callable[[], None], stop: threading.Event) -> None:
        super().__init__(config)
        self._on_ready = on_ready
        self._stop = stop

    async def main_loop(self) -> None:
        self._on_ready()
        await super().main_loop()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stop.is_set()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal lets the running answers finish, and a second one cuts them off."""
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._hang_up)
        self.should_exit = True

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class _Connection(H11Protocol):
    """Hangs up on a client that has stopped reading. uvicorn's faster parser has no limit on the size of headers."""

    _stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall_timer:
            self._stall_timer.cancel()

    def _watch(self, earlier_unsent: int | None = None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == earlier_unsent:
            self.transport.abort()
        elif unsent:
            self._stall_timer = self.loop.call_later(limits.STALL_SECONDS, self._watch, unsent)
