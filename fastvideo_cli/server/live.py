"""The content of a causal video that is still being made."""

import asyncio
from collections.abc import Callable
from typing import BinaryIO

from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.types import Send

from fastvideo_cli.server.connections import Connection

POLL_SECONDS = 0.05
READ_BYTES = 1 << 18


class LiveResponse(StreamingResponse):
    """A growing file, from its start. If the video is not finished after all, the reply breaks off, so that no client
    takes a part for the whole."""

    def __init__(
        self, request: Request, file: BinaryIO, is_growing: Callable[[], bool], is_whole: Callable[[], bool]
    ) -> None:
        super().__init__((), media_type="video/mp4", headers={"X-Accel-Buffering": "no"})  # or nginx holds it back
        self.connection: Connection = request.state.connection
        # HTTP/1.0 has no last chunk whose absence would show. There, only a reset differs from the reply's end.
        self.needs_reset = request.scope["http_version"] == "1.0"
        self.file = file
        self.is_growing = is_growing
        self.is_whole = is_whole

    async def stream_response(self, send: Send) -> None:
        self.connection.reset_on_close(self.needs_reset)
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        with self.file:
            is_growing = True
            while is_growing:
                await asyncio.sleep(POLL_SECONDS)
                is_growing = self.is_growing()  # first, so that the last read gets all
                while data := await asyncio.to_thread(self.file.read, READ_BYTES):
                    await send({"type": "http.response.body", "body": data, "more_body": True})
        if self.is_whole():
            self.connection.reset_on_close(False)
            await send({"type": "http.response.body", "more_body": False})
        else:
            self.connection.break_off()
            await asyncio.sleep(0)  # for uvicorn to see the connection go, or it logs an unfinished reply
