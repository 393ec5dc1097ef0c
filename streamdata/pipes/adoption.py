"""Turning a chain of torch's own pipes over paths into ours, so that its shuffling and sharding still count."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import IterDataPipe, graph, graph_settings
from torch.utils.data.datapipes import iter as torch_pipes
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from streamdata.pipes.chain import Pipe, ShardingFilter


def adopt(paths: Any, start: Callable[[Iterable[Any]], Pipe]) -> Pipe:
    """`start` makes the first pipe, from whatever comes before the steps that have a counterpart."""
    if isinstance(paths, Pipe):
        return paths
    if isinstance(paths, torch_pipes.ShardingFilter):
        return _AdoptedFilter(adopt(paths.source_datapipe, start), paths.groups)
    if isinstance(paths, torch_pipes.Shuffler):
        return adopt(paths.datapipe, start).shuffle(buffer_size=paths.buffer_size).set_shuffle(paths._enabled)
    if isinstance(paths, IterDataPipe):
        steps = graph_settings.get_all_graph_pipes(graph.traverse_dps(paths))
        # Read once, such a pipe would give each rank another order, or all of them the same share.
        if any(isinstance(step, torch_pipes.ShardingFilter | torch_pipes.Shuffler | ShardingFilter) for step in steps):
            raise TypeError(
                f"FileOpener cannot shuffle or shard paths through {type(paths).__name__}.\n"
                "Put shuffle() and sharding_filter() last, or after webdataset()."
            )
    return start(paths)


class _AdoptedFilter(ShardingFilter):
    """Shares its original's `groups`, on which the user may still call `apply_sharding`."""

    def __init__(self, datapipe: Pipe, groups: dict[int, tuple[int, int]]) -> None:
        super().__init__(datapipe)
        self._groups = groups

    def _rank(self) -> tuple[int, int]:
        given = self._groups.get(SHARDING_PRIORITIES.DISTRIBUTED) or self._groups.get(SHARDING_PRIORITIES.DEFAULT)
        return self._explicit or (given[::-1] if given else super()._rank())
