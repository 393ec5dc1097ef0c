"""Where a loader is in its run, and where its next pass starts."""

from typing import NamedTuple


class Point(NamedTuple):
    epoch: int
    samples_delivered: int  # Over all ranks. The epoch's length means that it is over.


class Progress:
    def __init__(self) -> None:
        self.reached = Point(0, 0)  # What a saved state says.
        self._restored: Point | None = None
        self._chosen_epoch: int | None = None

    def next_start(self, length: int) -> Point:
        restored, reached = self._restored, self.reached
        if self._chosen_epoch is not None:
            return restored if restored and restored.epoch == self._chosen_epoch else Point(self._chosen_epoch, 0)
        if reached.samples_delivered == length:
            return Point(reached.epoch + 1, 0)
        return restored or Point(reached.epoch, 0)

    def begin_pass(self, length: int) -> Point:
        self.reached = self.next_start(length)
        self._restored = self._chosen_epoch = None
        return self.reached

    def set_epoch(self, epoch: int) -> None:
        self._chosen_epoch = epoch
        restored = self._restored
        self.reached = restored if restored and restored.epoch == epoch else Point(epoch, 0)

    def restore(self, point: Point) -> None:
        self.reached = self._restored = point
        if self._chosen_epoch != point.epoch:
            self._chosen_epoch = None
