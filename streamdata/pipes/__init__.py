"""The datapipe chain that torchdata removed, over the same tar reader as `Loader`."""

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from streamdata.pipes.files import FileLister, FileOpener

__all__ = ["SHARDING_PRIORITIES", "FileLister", "FileOpener"]
