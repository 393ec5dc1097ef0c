"""Fitting a saved state to a loader's data: the same data, or with `allow_new_mix` another mix of it."""

import logging
from dataclasses import replace

from streamdata.datasets.blend import Blend, Shares
from streamdata.datasets.identity import differences, identify, identify_source, source_difference
from streamdata.datasets.restoring import remedy_for, restore
from streamdata.datasets.source import Source
from streamdata.errors import StateError
from streamdata.order.mixing import draws_before, interleave
from streamdata.order.settings import Order
from streamdata.schedule.ordering import lanes_and_window
from streamdata.schedule.schedule import BatchingRule, Point
from streamdata.state.state import SourcePosition, State

_log = logging.getLogger("streamdata")


def fit_state(
    saved: State, blend: Blend, order: Order | None, rule: BatchingRule, *, allow_new_mix: bool
) -> tuple[State, Blend]:
    """Returns the state to go on from, and the data as that state knows it."""
    restored = blend
    if len(saved.data) == len(blend.sources):
        restored = _with_sources(blend, [restore(source, then) for source, then in zip(blend.sources, saved.data)])
    identity = identify(restored)
    found = differences(saved.data, identity)
    if not found:
        _check_rule(saved.point, rule)
        if saved.point.rule_state:
            saved = replace(saved, point=rule.resume(restored, saved.shuffle, saved.point))
        return replace(saved, data=identity), restored

    problem = f"The state (there) was saved from other data than this loader has (here): {'; '.join(found)}."
    remedy = f"Open the same data, and {remedy_for(blend.sources, restored.sources)}."
    sources, matches = _match_sources(saved, blend)
    if all(match is None for match in matches):
        raise StateError(problem, remedy)
    if not allow_new_mix:
        raise StateError(problem, f"{remedy} To change the mix, pass allow_new_mix=True.")
    if saved.shuffle.kind in ("sequential", "partition"):
        raise StateError(problem, f"allow_new_mix needs random or quasi_random order, not {saved.shuffle.kind}.")
    if saved.point.rule_state:
        _check_rule(saved.point, rule)
        saved = _without_rule_state(saved, rule, _earlier_mix(saved, sources, matches))
    restored = _with_sources(blend, sources)
    return _with_new_mix(saved, restored, matches, order), restored


def _check_rule(point: Point, rule: BatchingRule) -> None:
    """Only the rule that has taken samples out of turn can tell which ones are left."""
    if point.rule_state and point.rule_state["rule"] != rule.name:
        raise StateError(
            f"The state is from within an epoch that {point.rule_state['rule']}, and this loader makes an epoch "
            f"that {rule.name}.",
            f"Finish the epoch with those settings, or leave the state out and call set_epoch({point.epoch + 1}).",
        )


def _without_rule_state(saved: State, rule: BatchingRule, blend: Blend | None) -> State:
    """Returns a state at the same point in which the samples that the rule had passed over simply come next."""
    epoch, delivered, _ = saved.point
    left_over = rule.left_over(blend, saved.shuffle, saved.point, saved.length)
    in_turn = draws_before(delivered + len(left_over), saved.quotas)
    passed_over = {number: draws for number, _, draws in interleave(left_over, saved.quotas)}
    due = draws_before(delivered, saved.quotas)

    reorderings = []
    offsets = []
    for number in range(len(saved.data)):
        earlier = saved.draws_before_epoch(number)
        own = earlier + passed_over.get(number, left_over[:0])
        taken = earlier + in_turn[number] - len(own)
        reorderings.append(saved.shuffle.reordering(number).then(taken, own))
        # The rule may have taken more of one source than its share so far, and less of another.
        offsets.append(saved.shuffle.offset(number) + taken - earlier - due[number])
    shuffle = replace(saved.shuffle, offsets=tuple(offsets), reorderings=tuple(reorderings))
    return replace(saved, point=Point(epoch, delivered), shuffle=shuffle)


def _with_sources(blend: Blend, sources: list[Source]) -> Blend:
    return blend if sources == blend.sources else Blend(sources, blend.shares)


def _positions_of_sources(state: State) -> list[SourcePosition]:
    """Returns where each source of the state's mix is, and after them each source that has left it."""
    shuffle = state.shuffle
    in_this_epoch = draws_before(state.point.samples_delivered, state.quotas)
    positions = []
    for number, identity in enumerate(state.data):
        position = SourcePosition(
            identity=identity,
            stream=shuffle.stream(number),
            lanes=shuffle.lanes[number],
            window=shuffle.windows[number],
            drawn=state.draws_before_epoch(number) + in_this_epoch[number],
            reordering=shuffle.reordering(number),
        )
        positions.append(position)
    return [*positions, *state.retired]


def _match_sources(saved: State, blend: Blend) -> tuple[list[Source], list[int | None]]:
    """Returns the blend's sources, restored, and the number of each among `_positions_of_sources`, if it has one."""
    unmatched = dict(enumerate(position.identity for position in _positions_of_sources(saved)))
    sources = []
    matches: list[int | None] = []
    for source in blend.sources:
        identity = identify_source(source)
        match = None
        for number, then in unmatched.items():
            if then["names"] != identity["names"]:
                continue
            restored = restore(source, then)
            if not source_difference(then, identity if restored is source else identify_source(restored)):
                source = restored
                match = number
                del unmatched[number]
                break
        sources.append(source)
        matches.append(match)
    return sources, matches


def _earlier_mix(saved: State, sources: list[Source], matches: list[int | None]) -> Blend | None:
    """Returns the mix that the state was saved on, or None if the new mix lacks one of its sources."""
    earlier = []
    for number in range(len(saved.data)):
        if number in matches:
            earlier.append(sources[matches.index(number)])
        elif saved.quotas[number]:
            return None
        else:
            earlier.append(sources[0])  # No sample came from it, so any source can hold its place.
    return Blend(earlier, Shares(weights=tuple(saved.quotas), length=saved.length))


def _with_new_mix(saved: State, blend: Blend, matches: list[int | None], order: Order | None) -> State:
    """The run keeps its epoch and its position. Each source's offset makes its next draw the one that was due."""
    epoch, delivered, _ = saved.point
    if delivered == saved.length or delivered > len(blend):
        delivered = len(blend)

    identity = identify(blend)
    known = _positions_of_sources(saved)
    unused_stream = 1 + max(position.stream for position in known)
    positions = []
    for number, match in enumerate(matches):
        if match is None:
            lanes, window = lanes_and_window(saved.shuffle.kind, order, blend.sources[number], world_size=1)
            positions.append(SourcePosition(identity[number], unused_stream + number, lanes, window, drawn=0))
        else:
            positions.append(known[match])

    offsets = []
    for position, quota, in_this_epoch in zip(positions, blend.quotas, draws_before(delivered, blend.quotas)):
        offsets.append(position.drawn - epoch * quota - in_this_epoch)
    shuffle = replace(
        saved.shuffle,
        lanes=tuple(position.lanes for position in positions),
        windows=tuple(position.window for position in positions),
        streams=tuple(position.stream for position in positions),
        offsets=tuple(offsets),
        reorderings=tuple(position.reordering for position in positions),
    )
    retired = tuple(position for number, position in enumerate(known) if number not in matches)
    new = [number for number, match in enumerate(matches) if match is None]
    _log.warning(
        "The mix has changed: %d dataset(s) go on where they were, %d of the state's are not in it, and %s.",
        len(matches) - len(new),
        len(retired),
        f"those at {new} start as new" if new else "none is new",
    )
    return State(Point(epoch, delivered), shuffle, identity, retired)
