"""The steps of one epoch after another, as a prefetcher goes through them."""

from streamdata.schedule.schedule import Schedule

_EPOCHS_KEPT_AROUND = 3


class StepSequence:
    """A schedule's steps and, if it is endless, those of all later epochs. Their batches are numbered from 0."""

    def __init__(self, first: Schedule, *, is_endless: bool) -> None:
        self.first = first
        self._is_endless = is_endless
        self._later: dict[int, Schedule] = {}
        self._steps_in_epoch = len(first.settings.after(1).steps)

    def __contains__(self, number: int) -> bool:
        return number < len(self.first) or (self._is_endless and self._steps_in_epoch > 0)

    def __getitem__(self, number: int) -> tuple[Schedule, int]:
        """Returns the schedule that a batch belongs to, and its step there."""
        if number < len(self.first):
            return self.first, number
        whole_epochs, step = divmod(number - len(self.first), self._steps_in_epoch)
        schedule = self._later.get(whole_epochs)
        if schedule is None:
            schedule = self.first.settings.after(whole_epochs + 1).schedule(self.first.blend)
            kept = {whole_epochs: schedule}  # A new dict, since other threads read the old one.
            for epochs, other in self._later.items():
                if abs(epochs - whole_epochs) < _EPOCHS_KEPT_AROUND:
                    kept[epochs] = other
            self._later = kept
        return schedule, step
