"""The content of a causal video that is still being made."""

import asyncio
from collections.abc import Callable
from typing import BinaryIO

from starlette.responses import StreamingResponse
from starlette.types import Send

POLL_SECONDS = 0.05
READ_BYTES = 1 << 18


class LiveResponse(StreamingResponse):
    """A growing file, from its start. If the video is not finished after all, the reply breaks off, so that no client
    takes a part for the whole."""

    def __init__(self, file: BinaryIO, is_growing: Callable[[], bool], is_whole: Callable[[], bool]) -> None:
        super().__init__((), media_type="video/mp4", headers={"X-Accel-Buffering": "no"})  # or nginx holds it back
        self.file = file
        self.is_growing = is_growing
        self.is_whole = is_whole

    async def stream_response(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        with self.file:
            is_growing = True
            while is_growing:
                await asyncio.sleep(POLL_SECONDS)
                is_growing = self.is_growing()  # first, so that the last read gets all
                while data := await asyncio.to_thread(self.file.read, READ_BYTES):
                    await send({"type": "http.response.body", "body": data, "more_body": True})
        if self.is_whole():
            await send({"type": "http.response.body", "more_body": False})
