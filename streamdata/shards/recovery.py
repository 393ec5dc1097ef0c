"""Giving a shard back the rows that it had when a state or a subset was saved."""

import copy
from dataclasses import replace

from streamdata.shards import version_1
from streamdata.shards.shard import Shard
from streamdata.shards.shard_index import ShardIndex


def with_saved_count(shard: Shard, count: int) -> Shard:
    """Returns a skipped shard with the count that it once had. Any other shard is returned as it is."""
    return _with_index(shard, shard.index.with_count(count))


def as_in_version_1(shard: Shard) -> Shard:
    """Returns the shard with the samples that version 1 of the grouping made of its members."""
    rule = shard.index.rule
    # That version took only the usual extensions for images.
    return _with_index(shard, shard.index.under(replace(rule, grouping=version_1.VERSION, image_member=None)))


def _with_index(shard: Shard, index: ShardIndex) -> Shard:
    if index is shard.index:
        return shard
    other = copy.copy(shard)
    other.index = index
    return other
