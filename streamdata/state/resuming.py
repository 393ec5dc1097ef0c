"""Fitting a saved state to a loader's data: the same data, or with `allow_new_mix` another mix of it."""

import logging
from dataclasses import replace

from streamdata.datasets.blend import Blend
from streamdata.datasets.identity import differences, identify, identify_source, source_difference
from streamdata.datasets.restoring import remedy_for, restore
from streamdata.datasets.source import Source
from streamdata.errors import StateError
from streamdata.order.mixing import draws_before
from streamdata.order.settings import Order
from streamdata.schedule.buckets.sorted_steps import Chunks
from streamdata.schedule.ordering import lanes_and_window
from streamdata.schedule.schedule import Bucketing, Point
from streamdata.state.state import Bookmark, State

_log = logging.getLogger("streamdata")


def fit_state(saved: State, blend: Blend, order: Order | None, *, allow_new_mix: bool) -> tuple[State, Blend]:
    """The state to go on from, and the data as the state knows it."""
    restored = blend
    if len(saved.data) == len(blend.sources):
        restored = _with_sources(blend, [restore(source, then) for source, then in zip(blend.sources, saved.data)])
    identity = identify(restored)
    found = differences(saved.data, identity)
    if not found:
        return replace(saved, data=identity), restored

    problem = f"The state (there) was saved from other data than this loader has (here): {'; '.join(found)}."
    remedy = f"Open the same data, and {remedy_for(blend.sources, restored.sources)}."
    _, bookmarks, _ = _match_sources(saved, blend)
    if not any(bookmarks):
        raise StateError(problem, remedy)
    if not allow_new_mix:
        raise StateError(problem, f"{remedy} To change the mix, pass allow_new_mix=True.")
    if saved.shuffle.kind in ("sequential", "partition"):
        raise StateError(problem, f"allow_new_mix needs random or quasi_random order, not {saved.shuffle.kind}.")
    saved = _past_begun_chunk(saved)
    sources, bookmarks, unmatched = _match_sources(saved, blend)
    restored = _with_sources(blend, sources)
    return _with_new_mix(saved, restored, bookmarks, unmatched, order), restored


def check_sorting(point: Point, bucketing: Bucketing | None) -> None:
    """Within an epoch of buckets, only the same sorting can tell which samples are left."""
    if point.sorting is None or (bucketing and bucketing.name == point.sorting.by):
        return
    here = f"sorts by {bucketing.name}" if bucketing else "has no AspectBuckets"
    raise StateError(
        f"The state is from within an epoch that AspectBuckets sorted by {point.sorting.by}, and this loader {here}.",
        f"Finish the epoch with those settings, or leave the state out and call set_epoch({point.epoch + 1}).",
    )


def _past_begun_chunk(saved: State) -> State:
    """A new mix knows only how many samples each source has given, so what buckets have left over is skipped."""
    epoch, delivered, sorting = saved.point
    if sorting is None:
        return saved
    frontier = Chunks(sorting.stretches, saved.length).frontier(delivered)
    if frontier > delivered:
        _log.warning("With the new mix, %d samples that were sorted into buckets are skipped.", frontier - delivered)
    return replace(saved, point=Point(epoch, frontier))


def _with_sources(blend: Blend, sources: list[Source]) -> Blend:
    return blend if sources == blend.sources else Blend(sources, blend.shares)


def _bookmarks(state: State) -> list[Bookmark]:
    shuffle = state.shuffle
    quotas = [source["quota"] for source in state.data]
    in_this_epoch = draws_before(state.point.samples_delivered, quotas)
    bookmarks = []
    for number, identity in enumerate(state.data):
        drawn = shuffle.offset(number) + state.point.epoch * quotas[number] + in_this_epoch[number]
        lanes = shuffle.lanes[number]
        bookmarks.append(Bookmark(identity, shuffle.stream(number), lanes, shuffle.windows[number], drawn))
    return [*bookmarks, *state.retired]


def _match_sources(saved: State, blend: Blend) -> tuple[list[Source], list[Bookmark | None], list[Bookmark]]:
    """The blend's sources, restored; the bookmark of each that the state has; and the bookmarks left over."""
    unmatched = _bookmarks(saved)
    sources = []
    bookmarks: list[Bookmark | None] = []
    for source in blend.sources:
        identity = identify_source(source)
        match = None
        for bookmark in unmatched:
            if bookmark.identity["names"] != identity["names"]:
                continue
            restored = restore(source, bookmark.identity)
            if not source_difference(bookmark.identity, identity if restored is source else identify_source(restored)):
                source, match = restored, bookmark
                unmatched.remove(bookmark)
                break
        sources.append(source)
        bookmarks.append(match)
    return sources, bookmarks, unmatched


def _with_new_mix(
    saved: State, blend: Blend, matched: list[Bookmark | None], retired: list[Bookmark], order: Order | None
) -> State:
    """The run keeps its epoch and its position. Each source's offset makes its next draw the one that was due."""
    epoch, delivered, _ = saved.point
    if delivered == saved.length or delivered > len(blend):
        delivered = len(blend)

    identity = identify(blend)
    unused_stream = 1 + max(bookmark.stream for bookmark in _bookmarks(saved))
    bookmarks = []
    for number, bookmark in enumerate(matched):
        if bookmark is None:
            lanes, window = lanes_and_window(saved.shuffle.kind, order, blend.sources[number], world_size=1)
            bookmark = Bookmark(identity[number], unused_stream + number, lanes, window, drawn=0)
        bookmarks.append(bookmark)

    offsets = []
    for bookmark, quota, in_this_epoch in zip(bookmarks, blend.quotas, draws_before(delivered, blend.quotas)):
        offsets.append(bookmark.drawn - epoch * quota - in_this_epoch)
    shuffle = replace(
        saved.shuffle,
        lanes=tuple(bookmark.lanes for bookmark in bookmarks),
        windows=tuple(bookmark.window for bookmark in bookmarks),
        streams=tuple(bookmark.stream for bookmark in bookmarks),
        offsets=tuple(offsets),
    )
    new = [number for number, bookmark in enumerate(matched) if bookmark is None]
    _log.warning(
        "The mix has changed: %d dataset(s) go on where they were, %d of the state's are not in it, and %s.",
        len(matched) - len(new),
        len(retired),
        f"those at {new} start as new" if new else "none is new",
    )
    return State(Point(epoch, delivered), shuffle, identity, tuple(retired))
