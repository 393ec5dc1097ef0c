"""Checking that all ranks would load the same epoch."""

from typing import Any

from streamdata.cluster.exchange import exchange
from streamdata.datasets.identity import differences
from streamdata.errors import StateError


def verify(settings: dict[str, Any], rank: int, world_size: int, group: Any) -> None:
    replies = exchange((rank, settings), world_size, group)
    if sorted(ranks := [who for who, _ in replies]) != list(range(world_size)):
        raise StateError(
            f"The loaders have the ranks {ranks}.", f"Give each process its own, from 0 to {world_size - 1}."
        )
    first, expected = replies[0]
    for who, theirs in replies[1:]:
        found = differences(theirs["data"], expected["data"]) or [
            f"{name} is {theirs[name]} there, and {value} here"
            for name, value in expected.items()
            if theirs[name] != value and name != "data"
        ]
        if found:
            raise StateError(
                f"Rank {who} (there) and rank {first} (here) would not load the same epoch: {'; '.join(found)}.",
                "Every rank needs the same shards and the same settings, the seed too.",
            )
