"""Sending one message from each rank to all the others."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from streamdata.cluster import launchers
from streamdata.errors import StateError


def exchange(message: Any, world_size: int, group: Any, device: torch.device | None = None) -> Sequence[Any]:
    if world_size == 1:
        return [message]
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(f"{world_size} ranks cannot communicate before torch.distributed.init_process_group.")
    replies = [None] * dist.get_world_size(group)
    try:
        with _on_own_gpu(group, device):
            dist.all_gather_object(replies, message, group)
    except RuntimeError as error:
        raise StateError(
            f"Another rank did not answer: {error}", "Look for its error, such as a shard that is missing on its node."
        ) from error
    if len(replies) != world_size:
        raise ValueError(
            f"The loader has {world_size} ranks, and the group {len(replies)}.\nPass the loader's own as group=."
        )
    return replies


def _on_own_gpu(group: Any, device: torch.device | None) -> AbstractContextManager[Any]:
    """NCCL sends objects through the current device, which is 0 on every rank until `set_device` is called."""
    if dist.get_backend(group) not in ("nccl", "cuda:nccl"):
        return nullcontext()
    if device is None or device.type != "cuda":
        device = getattr(group or dist.group.WORLD, "bound_device_id", None)
    if device is not None:
        return torch.cuda.device(device)
    local_rank = launchers.local_rank() or 0
    if torch.cuda.current_device() == 0 and local_rank < torch.cuda.device_count():
        return torch.cuda.device(local_rank)
    return nullcontext()
