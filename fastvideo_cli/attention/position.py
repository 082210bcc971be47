"""Where a stock pipeline is in its loop."""

from collections.abc import Callable
from functools import wraps
from typing import Any


class Clock:
    """Follows the scheduler: new timesteps start a video, and each `step` ends a step.

    Timestep values repeat, so they cannot identify a step. The scheduler is looked up on every call,
    because people replace it.
    """

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.step = self.steps = self.branch = 0  # the branch counts the transformer's calls within a step
        self.expert_since = 0  # the step at which the current transformer took over
        self.on_step: list[Callable[[], None]] = []
        self._timesteps = self._expert = None

    def tick(self, expert: Any) -> bool:
        """Call before each call of a transformer. True if it is a video's first."""
        scheduler = self.pipe.scheduler
        if getattr(scheduler, "_fastvideo_clock", None) is None:
            self._follow(scheduler)
        scheduler._fastvideo_clock = self  # pipelines may share a scheduler
        first = scheduler.timesteps is not self._timesteps
        if first:
            self._timesteps, self.steps, self.step, self.branch = scheduler.timesteps, len(scheduler.timesteps), 0, -1
        if first or expert is not self._expert:
            self._expert, self.expert_since = expert, self.step
        self.branch += 1
        return first

    @staticmethod
    def _follow(scheduler: Any) -> None:
        stock = scheduler.step

        @wraps(stock)  # pipelines read the signature
        def step(*args: Any, **kwargs: Any) -> Any:
            result, clock = stock(*args, **kwargs), scheduler._fastvideo_clock
            clock.step, clock.branch = clock.step + 1, -1
            for listener in clock.on_step:
                listener()
            return result

        scheduler.step = step
