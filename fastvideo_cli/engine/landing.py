"""The end of a video's path, which needs neither the device nor the other ranks: its file is finished and named."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from fastvideo_cli.engine.delivery import Delivery
from fastvideo_cli.engine.events import Done
from fastvideo_cli.parallel.mesh import Group


@dataclass
class Landing:
    """A video that is decoded, and whose last frames may still be waiting for the encoder."""

    done: Done  # as far as it is known
    delivery: Delivery | None = None  # None if the video was there already
    held: ExitStack = field(default_factory=ExitStack)  # the open file, and the claim on its name

    def land(self) -> Done:
        """Finish the video's files. The replica's first rank calls this once, from any thread."""
        delivery = self.delivery
        if delivery is None or self.done.record is None:
            return self.done
        with self.held:
            record = delivery.finish(self.done.record)
        frames, sound = delivery.wanted_frames(), delivery.wanted_sound()
        return replace(self.done, record=record, frames=frames, sound=sound, unwritten=tuple(delivery.unwritten))

    def land_on(self, ranks: Group) -> Done:
        """Land it while the other ranks wait, so that all of them raise any error."""
        return ranks.run_for_rank0(self.land) or self.done
