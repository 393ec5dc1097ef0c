"""Letting `StatefulDataLoader` see a chain's state.

Every `DataLoader` puts a datapipe in a private wrapper of torch's, which has no `state_dict` and passes none on.
No public hook reaches past it, so a wrapper that is given one of our chains becomes a subclass that does pass
the state on. Other wrappers are left as they are.
"""

from collections.abc import Iterator, Mapping
from functools import wraps
from typing import Any

import torch
from torch.utils.data.datapipes import datapipe as torch_datapipe
from torch.utils.data.datapipes.iter import IterableWrapper

from streamdata.pipes.chain import Batcher, Pipe


def _checked_wrapper() -> Any:
    """Returns torch's wrapper class. Raises if it has changed, since a run would then resume from the wrong place."""
    wrapper = getattr(torch_datapipe, "_IterDataPipeSerializationWrapper", None)
    if wrapper is None or "_datapipe" not in vars(wrapper(IterableWrapper([]))):
        raise ImportError(
            f"torch {torch.__version__} has changed how a DataLoader wraps a datapipe, so streamdata.pipes could not "
            "save its state.\nInstall torch 2.16 or earlier, upgrade streamdata, or use streamdata.Loader."
        )
    return wrapper


Wrapper = _checked_wrapper()


class StatefulWrapper(Wrapper):  # type: ignore[misc,valid-type]
    def state_dict(self) -> dict[str, Any]:
        return self._datapipe.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._datapipe.load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:
        """Returns an iterator that has no state of its own, so that a state is loaded once, before the pass.

        torch's wrapper returns itself. Before Python 3.12, the loader would then load the state a second time.
        """
        return iter(self._datapipe)


def show_state_through_wrapper() -> None:
    wrap = Wrapper.__init__

    @wraps(wrap)
    def wrap_and_show_state(wrapper: Any, datapipe: Any) -> None:
        wrap(wrapper, datapipe)
        if isinstance(datapipe, Pipe | Batcher) and datapipe.is_resumable():
            wrapper.__class__ = StatefulWrapper

    Wrapper.__init__ = wrap_and_show_state
