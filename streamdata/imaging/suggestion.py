"""Telling a user that their pipeline could run in the kernel."""

import logging
from typing import Any

from streamdata.imaging.patches import Patches
from streamdata.imaging.pipelines import kind_of
from streamdata.imaging.transform import ImageTransform

_logger = logging.getLogger("streamdata")
_suggested: set[ImageTransform] = set()


def suggest_conversion(transform: Any) -> None:
    """Logs, once for each pipeline, that it could run in the kernel. Silent for any other callable."""
    if kind_of(transform) != "Compose":
        return
    try:
        converted = ImageTransform.from_torchvision(transform)
    except (ValueError, TypeError, AttributeError):  # The last is for a version that keeps its settings otherwise.
        return
    if converted in _suggested or isinstance(converted.size, Patches):  # Ours pads them, so it is no drop-in.
        return
    _suggested.add(converted)
    _logger.warning(
        "This image transform runs in Pillow, and streamdata's kernel can do the same several times as fast. "
        "To use it, write:\n    transform = streamdata.ImageTransform.from_torchvision(transform)"
    )
