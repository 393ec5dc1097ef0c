"""Whether the node's cache suits a pass, told before the first download."""

from streamdata.datasets.blend import Blend
from streamdata.datasets.source import Source
from streamdata.errors import StorageError, warn
from streamdata.loading import host
from streamdata.order.locality import blocks_held, look_ahead, nodes_per_block
from streamdata.order.plan import Plan
from streamdata.order.steps import Steps
from streamdata.storage.sizes import show_size

_WORTH_A_WARNING = 1.05


def choose_horizon(blend: Blend, plan: Plan, steps: Steps, batches_ahead: int) -> int:
    """How many steps before its first use a shard is fetched."""
    if plan.shuffle.kind == "quasi_random":
        return max(batches_ahead, look_ahead(plan, steps))
    longest = max(int(source.counts.max()) for source in blend.sources)
    return max(batches_ahead, min(longest // steps.global_batch + 1, 256))


def check_cache(blend: Blend, plan: Plan, steps: Steps, rank: int, ahead: int, *, by_range: bool) -> None:
    """`ahead` is how many steps lie between the oldest batch in use and the furthest download."""
    cached = {
        at: source
        for at, source in enumerate(blend.sources)
        if source.uses_cache and blend.quotas[at] and not (by_range and all(s.has_offsets for s in source.shards))
    }
    if not cached:
        return
    per_node, kind = host.ranks_per_node(steps.world_size), plan.shuffle.kind
    # An FFCV file is cached whole, though its blocks are pages.
    by_shard = {at for at, source in cached.items() if len(source.layout.counts) == len(source.shards)}
    sizes = {at: source.counts * source.bytes_per_sample for at, source in cached.items()}
    if kind == "quasi_random":
        first = rank // per_node * per_node
        moments = blocks_held(plan, steps, range(first, min(first + per_node, steps.world_size)), ahead)
        needed = max(sum(sizes[at][block] for at, block in held if at in by_shard) for held in moments)
        needed += sum(sizes[at].sum() for at in cached.keys() - by_shard)
    elif kind == "sequential":
        needed = sum(_stretch(source, (ahead + 1) * steps.global_batch) for source in cached.values())
    else:
        needed = sum(
            size[cached[at].layout.counts > 0].sum() if at in by_shard else size.sum() for at, size in sizes.items()
        )

    cache = min((shard.file.cache for source in cached.values() for shard in source.shards), key=lambda c: c.limit)
    if needed > cache.limit:
        other = {"quasi_random": ", or an Order with fewer lanes or a smaller window", "sequential": ""}
        raise StorageError(
            f"In {kind} order this node needs a cache of about {show_size(1.1 * needed)}, and the limit of "
            f"{cache.dir} is {show_size(cache.limit)}.",
            f"Pass cache=Cache(limit=...) to open_dataset{other.get(kind, ', or shuffle in quasi_random order')}.",
        )
    is_shared_out = kind == "quasi_random" and rank == 0 and per_node < steps.world_size
    if is_shared_out and (factor := nodes_per_block(plan, steps, per_node)) > _WORTH_A_WARNING:
        nodes, lanes = -(-steps.world_size // per_node), max(plan.shuffle.lanes)
        warn(
            f"Each shard will be fetched about {factor:.2f} times an epoch. For once, choose Order(lanes=...) "
            f"so that the nodes ({nodes}) divide the lanes ({lanes}), and the lanes divide the global batch "
            f"({steps.global_batch}).",
            once_for=f"lanes {cache.dir} {nodes} {lanes} {steps.global_batch}",
        )


def _stretch(source: Source, samples: int) -> float:
    """The bytes of the shards that some samples in a row can touch."""
    return min(samples + 2 * int(source.counts.max()), int(source.starts[-1])) * source.bytes_per_sample
