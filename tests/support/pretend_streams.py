"""Streams and events that log their calls, and run a side stream's copies as late as CUDA may.

A copy happens only when something waits for it. So a missing wait gives old bytes, and so does a staging buffer
that is filled again too soon.
"""

import threading
from collections import deque
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fastvideo_cli.parallel import devices, uploads


class Logged(NamedTuple):
    call: str
    stream: object
    subject: object  # an event, or a copy's source and target
    on_main_thread: bool


LOG = []
PINNED = []
_lock, _thread = threading.RLock(), threading.local()


def log(call, stream, subject=None):
    LOG.append(Logged(call, stream, subject, threading.current_thread() is threading.main_thread()))


class Stream:
    def __init__(self, device=None):
        self.pending, self.finished = deque(), 0

    def run_until(self, count):
        with _lock:
            while self.finished < count:
                source, target = self.pending.popleft()
                target.numpy()[:] = source.numpy()
                self.finished += 1

    def queued(self):
        with _lock:
            return self.finished + len(self.pending)

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        log("wait", self, event)
        event.complete()

    def synchronize(self):
        log("synchronize", self)
        self.run_until(self.queued())


COMPUTE = Stream()


class Event:
    stream, position, was_asked = COMPUTE, 0, False

    def __init__(self, **options):
        self.options = options

    def record(self, stream=COMPUTE):
        log("record", stream, self)
        self.stream, self.position = stream, stream.queued()

    def query(self):
        """A side stream's kernels are taken to outlast the first look at them."""
        log("query", self.stream, self)
        was_asked, self.was_asked = self.was_asked, True
        return was_asked

    def complete(self):
        self.stream.run_until(self.position)

    def synchronize(self):
        log("synchronize", self.stream, self)
        self.complete()


def current_stream(device=None):
    return getattr(_thread, "stream", COMPUTE)


@contextmanager
def on_stream(stream):
    previous, _thread.stream = current_stream(), stream
    try:
        yield
    finally:
        _thread.stream = previous


def defer_copy(target, source):
    """Queue a copy to the device, if a side stream is current."""
    stream = current_stream()
    if stream is COMPUTE:
        return False
    log("copy", stream, (source, target))
    with _lock:
        stream.pending.append((source, target))
    return True


def pinned_bytes(size):
    PINNED.append(torch.empty(size, dtype=torch.uint8))
    return PINNED[-1]


def install():
    torch.cuda.Stream, torch.cuda.Event = Stream, Event
    torch.cuda.current_stream, torch.cuda.stream = current_stream, on_stream
    devices.pinned_bytes = pinned_bytes
    uploads.CHUNK_BYTES = 1 << 14  # so that a tiny block takes several
