"""Counting a shuffle's passes, so that each has another epoch without `set_epoch`.

A `DataLoader`'s workers iterate over copies of the chain, so they share the count with the process that started them.
Only that process settles a pass's epoch, before any worker reads a sample. So a worker that starts late cannot take
the epoch that a quick one has asked for next.
"""

from torch.utils.data import get_worker_info

from streamdata.pipes.shared_numbers import SharedNumbers

_CURRENT, _NEXT, _IS_CHOSEN = range(3)


class Epochs:
    def __init__(self) -> None:
        self._numbers = SharedNumbers(3)

    def choose(self, epoch: int) -> None:
        """Sets the epoch of the next pass."""
        self._numbers.values[:] = epoch, epoch, True

    def begin_pass(self) -> int:
        """Returns the epoch of a pass that is about to begin. Calling it again changes nothing."""
        values = self._numbers.values
        if get_worker_info() is None:
            values[_CURRENT] = values[_NEXT]
        return int(values[_CURRENT])

    def share_with_workers(self) -> None:
        """Settles the epoch for the workers that a `DataLoader` is about to start or to wake."""
        self.begin_pass()
        self._numbers.share()

    def resume(self, epoch: int) -> None:
        """Notes that a state of `epoch` is being resumed, which may have no sample left."""
        if not self._numbers.values[_IS_CHOSEN]:
            self.use_up(epoch)

    def use_up(self, epoch: int) -> None:
        """Makes the next pass take the epoch after `epoch`."""
        values = self._numbers.values
        values[_NEXT] = epoch + 1
        values[_IS_CHOSEN] = False
