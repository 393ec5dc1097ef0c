"""Exact, resumable and fast loading of WebDataset shards and FFCV files into PyTorch.

The names below, and those of `streamdata.pipes`, are the public API. Everything else is private.
They are imported on first use, so that the command line need not wait for torch.

The public exceptions are `DataError`, for whatever is wrong with data, storage or a saved state; its
subclass `SampleError`, for one sample; and `DataWarning`. A mistaken argument is a `ValueError` or a
`TypeError`. A worker that dies is a `concurrent.futures.process.BrokenProcessPool`. The `DataError` of a
missing file is also a `FileNotFoundError`, and that of a loader's `timeout` a `TimeoutError`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamdata.datasets.dataset import Dataset as Dataset
    from streamdata.datasets.dataset import mix as mix
    from streamdata.datasets.opening import open_dataset as open_dataset
    from streamdata.errors import DataError as DataError
    from streamdata.errors import DataWarning as DataWarning
    from streamdata.errors import SampleError as SampleError
    from streamdata.export.ffcv import write_ffcv_dataset as write_ffcv_dataset
    from streamdata.fields.field import Field as Field
    from streamdata.fields.field import OneOf as OneOf
    from streamdata.imaging.augment import ColorJitter as ColorJitter
    from streamdata.imaging.augment import GaussianBlur as GaussianBlur
    from streamdata.imaging.augment import Grayscale as Grayscale
    from streamdata.imaging.augment import RandAugment as RandAugment
    from streamdata.imaging.augment import RandomErasing as RandomErasing
    from streamdata.imaging.augment import Solarize as Solarize
    from streamdata.imaging.buckets import AspectBuckets as AspectBuckets
    from streamdata.imaging.crops import CenterCrop as CenterCrop
    from streamdata.imaging.crops import Pad as Pad
    from streamdata.imaging.crops import RandomCrop as RandomCrop
    from streamdata.imaging.crops import RandomResizedCrop as RandomResizedCrop
    from streamdata.imaging.crops import Squash as Squash
    from streamdata.imaging.patches import Patches as Patches
    from streamdata.imaging.ramp import ResolutionRamp as ResolutionRamp
    from streamdata.imaging.transform import ImageTransform as ImageTransform
    from streamdata.loading.loader import Loader as Loader
    from streamdata.order.settings import Order as Order
    from streamdata.pipes.transform import apply_transform as apply_transform
    from streamdata.recipes.clip import build_dataloader as build_dataloader
    from streamdata.recipes.clip import build_preprocess as build_preprocess
    from streamdata.recipes.datapipe import build_datapipe as build_datapipe
    from streamdata.recipes.hugging_face import HfTrainer as HfTrainer
    from streamdata.recipes.imagenet import get_loader as get_loader
    from streamdata.recipes.imagenet import get_train_loader_strong_aug as get_train_loader_strong_aug
    from streamdata.recipes.lightning import ImagenetFfcvDataModule as ImagenetFfcvDataModule
    from streamdata.recipes.open_clip import open_clip_data as open_clip_data
    from streamdata.storage.cache import Cache as Cache

__version__ = "0.2.0"

_HOMES = {
    "AspectBuckets": "imaging.buckets",
    "Cache": "storage.cache",
    "CenterCrop": "imaging.crops",
    "ColorJitter": "imaging.augment",
    "DataError": "errors",
    "DataWarning": "errors",
    "Dataset": "datasets.dataset",
    "Field": "fields.field",
    "GaussianBlur": "imaging.augment",
    "Grayscale": "imaging.augment",
    "HfTrainer": "recipes.hugging_face",
    "ImageTransform": "imaging.transform",
    "ImagenetFfcvDataModule": "recipes.lightning",
    "Loader": "loading.loader",
    "OneOf": "fields.field",
    "Order": "order.settings",
    "Pad": "imaging.crops",
    "Patches": "imaging.patches",
    "RandAugment": "imaging.augment",
    "RandomCrop": "imaging.crops",
    "RandomErasing": "imaging.augment",
    "RandomResizedCrop": "imaging.crops",
    "ResolutionRamp": "imaging.ramp",
    "SampleError": "errors",
    "Solarize": "imaging.augment",
    "Squash": "imaging.crops",
    "apply_transform": "pipes.transform",
    "build_dataloader": "recipes.clip",
    "build_datapipe": "recipes.datapipe",
    "build_preprocess": "recipes.clip",
    "get_loader": "recipes.imagenet",
    "get_train_loader_strong_aug": "recipes.imagenet",
    "mix": "datasets.dataset",
    "open_clip_data": "recipes.open_clip",
    "open_dataset": "datasets.opening",
    "write_ffcv_dataset": "export.ffcv",
}
__all__ = [name for name in _HOMES if name not in ("HfTrainer", "ImagenetFfcvDataModule")]  # Optional trainers.


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'streamdata' has no attribute {name!r}")
    return getattr(import_module(f"streamdata.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
