"""Where a loader is in its run, and where its next pass starts."""

from streamdata.schedule.schedule import Point


class Progress:
    """A pass that is left early starts again where it began. A stream goes on from where it was left."""

    def __init__(self) -> None:
        self.reached = Point(0, 0)  # What a saved state says.
        self.jumps = 0  # How often the user has moved the position.
        self.false_starts = 0  # Passes in a row that began at one point, and that were left early.
        self._resume_at: Point | None = None  # From a state or a stream, until a pass has finished an epoch.
        self._chosen_epoch: int | None = None
        self._unfinished: Point | None = None  # Where the last pass began.

    def next_start(self, length: int) -> Point:
        epoch = self._chosen_epoch
        if epoch is None:
            if self.reached.samples_delivered == length:
                return Point(self.reached.epoch + 1, 0)
            epoch = self.reached.epoch
        return self._start_of(epoch)

    def begin_pass(self, length: int) -> Point:
        start = self.next_start(length)
        self.false_starts = self.false_starts + 1 if start == self._unfinished else 0
        self.reached = start
        self._unfinished = start
        self._chosen_epoch = None
        return start

    def advance(self, point: Point, length: int, *, is_stream: bool) -> None:
        self.reached = point
        if is_stream:
            self._chosen_epoch = None
        if point.samples_delivered == length:
            self._resume_at = None
            self._unfinished = None
        elif is_stream:
            self._resume_at = point
            self._unfinished = None

    def set_epoch(self, epoch: int, length: int) -> None:
        if self._start_of(epoch) != self.next_start(length):
            self.jumps += 1
        self.reached = self._start_of(epoch)
        self._chosen_epoch = epoch
        self._unfinished = None

    def restore(self, point: Point) -> None:
        self.jumps += 1
        self.reached = point
        self._resume_at = point
        self._unfinished = None
        if self._chosen_epoch != point.epoch:
            self._chosen_epoch = None

    def _start_of(self, epoch: int) -> Point:
        if self._resume_at and self._resume_at.epoch == epoch:
            return self._resume_at
        return Point(epoch, 0)
