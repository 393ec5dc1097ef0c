"""The datapipe chain that torchdata removed, over the same tar reader as `Loader`."""

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from streamdata.pipes import stateful_loader
from streamdata.pipes.starts import FileLister, FileOpener

stateful_loader.show_state_through_wrapper()

__all__ = ["SHARDING_PRIORITIES", "FileLister", "FileOpener"]
