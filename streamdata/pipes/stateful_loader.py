"""Letting `StatefulDataLoader` see a chain's state.

Every `DataLoader` puts a datapipe in a wrapper of torch's, which has no `state_dict` and passes none on.
So a wrapper that is given one of our chains becomes a subclass that does. Others are left as they are.
"""

from collections.abc import Mapping
from functools import wraps
from typing import Any

from torch.utils.data.datapipes.datapipe import _IterDataPipeSerializationWrapper as Wrapper

from streamdata.pipes.chain import Batcher, Pipe


class StatefulWrapper(Wrapper):
    def state_dict(self) -> dict[str, Any]:
        return self._datapipe.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The loader calls this when the pass has already been asked for."""
        self._datapipe.load_state_dict(state)
        self._datapipe_iter = iter(self._datapipe)


def show_state_through_wrapper() -> None:
    wrap = Wrapper.__init__

    @wraps(wrap)
    def wrap_and_show_state(wrapper: Any, datapipe: Any) -> None:
        wrap(wrapper, datapipe)
        if isinstance(datapipe, Pipe | Batcher) and datapipe.is_resumable():
            wrapper.__class__ = StatefulWrapper

    Wrapper.__init__ = wrap_and_show_state  # type: ignore[method-assign]
