"""HTTP connections that a reply can break off, and that end with the server."""

import asyncio
import socket
import struct
from contextlib import suppress

from uvicorn.protocols.http.h11_impl import H11Protocol

SHUTDOWN_SECONDS = 1  # for the requests that are under way


class Connection(H11Protocol):
    """uvicorn's protocol, which a request finds as `request.state.connection`. ASGI has no way to break a reply off."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {"connection": self}

    def shutdown(self) -> None:
        """Have a long request end as if its client had left. uvicorn would cancel it, and print a traceback."""
        super().shutdown()
        self.loop.call_later(SHUTDOWN_SECONDS, self.break_off)

    def break_off(self) -> None:
        if self in self.connections:  # it is not lost yet
            self.transport.abort()

    def reset_on_close(self, enabled: bool) -> None:
        """Choose whether the peer sees an error, and not an end, when the socket closes, even if by a kill."""
        linger = struct.pack("ii", enabled, 0)
        with suppress(OSError):  # the peer has left
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
