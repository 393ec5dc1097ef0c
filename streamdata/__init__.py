"""Exact, resumable and fast loading of WebDataset shards and FFCV files into PyTorch.

The names below, and those of `streamdata.pipes`, are the public API. Everything else is private.
They are imported on first use, so that the command line need not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamdata.datasets.dataset import Dataset as Dataset
    from streamdata.datasets.dataset import mix as mix
    from streamdata.datasets.opening import open_dataset as open_dataset
    from streamdata.errors import DataError as DataError
    from streamdata.errors import DataWarning as DataWarning
    from streamdata.imaging.augment import RandAugment as RandAugment
    from streamdata.imaging.crops import CenterCrop as CenterCrop
    from streamdata.imaging.crops import RandomResizedCrop as RandomResizedCrop
    from streamdata.imaging.ramp import ResolutionRamp as ResolutionRamp
    from streamdata.imaging.transform import ImageTransform as ImageTransform
    from streamdata.loading.loader import Loader as Loader
    from streamdata.order.settings import Order as Order
    from streamdata.recipes.clip import build_dataloader as build_dataloader
    from streamdata.recipes.clip import build_preprocess as build_preprocess
    from streamdata.recipes.open_clip import open_clip_data as open_clip_data
    from streamdata.storage.cache import Cache as Cache

__version__ = "0.1.0"

_HOMES = {
    "Cache": "storage.cache",
    "CenterCrop": "imaging.crops",
    "DataError": "errors",
    "DataWarning": "errors",
    "Dataset": "datasets.dataset",
    "ImageTransform": "imaging.transform",
    "Loader": "loading.loader",
    "Order": "order.settings",
    "RandAugment": "imaging.augment",
    "RandomResizedCrop": "imaging.crops",
    "ResolutionRamp": "imaging.ramp",
    "build_dataloader": "recipes.clip",
    "build_preprocess": "recipes.clip",
    "mix": "datasets.dataset",
    "open_clip_data": "recipes.open_clip",
    "open_dataset": "datasets.opening",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'streamdata' has no attribute {name!r}")
    return getattr(import_module(f"streamdata.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
