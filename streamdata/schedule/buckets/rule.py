"""`BucketRule`: makes the schedule for `AspectBuckets`, and judges whether a saved sorting can be repeated."""

from dataclasses import dataclass

import numpy as np

from streamdata.datasets.blend import Blend
from streamdata.errors import StateError
from streamdata.formats.sources import FieldSource, name_of
from streamdata.imaging.buckets import AspectBuckets
from streamdata.order.hashing import Ints
from streamdata.order.settings import Shuffle
from streamdata.schedule.buckets.saved import Sorting, digest_of
from streamdata.schedule.buckets.schedule import BucketSchedule
from streamdata.schedule.buckets.sizes import ImageSizes
from streamdata.schedule.buckets.sorted_steps import Chunks, SortedSteps, Stretch
from streamdata.schedule.schedule import BatchingRule, Point, Schedule, ScheduleSettings, plan_epoch

_WITHIN_A_CHUNK = "The state is from the middle of some steps that AspectBuckets sorted together"


@dataclass(frozen=True)
class BucketRule(BatchingRule):
    """Sorts an epoch by the shapes of the images in `source`. The buckets themselves do not change the order."""

    buckets: AspectBuckets
    source: FieldSource
    exif_orientation: bool

    @property
    def name(self) -> str:
        return f"AspectBuckets sorted by {name_of(self.source)!r} with exif_orientation={self.exif_orientation}"

    def schedule(self, blend: Blend, settings: ScheduleSettings) -> Schedule:
        saved = None
        if settings.rule_state:
            saved = Sorting.from_json(settings.rule_state, settings.steps.start)
        return BucketSchedule(blend, settings, self.buckets, self._sizes(blend, saved), saved)

    def resume(self, blend: Blend, shuffle: Shuffle, point: Point) -> Point:
        saved = _sorting_at(point)
        obstacle = self._obstacle(blend, shuffle, point)
        if obstacle is None:
            return point
        if saved.left_over is None:
            raise _cannot_sort_again(obstacle, shuffle, point, len(blend))
        stretch = Stretch(point.samples_delivered, saved.stretches[-1].global_batch, carried=saved.left_over)
        afresh = Sorting((stretch,), sizes=None, left_over=saved.left_over)
        return point._replace(rule_state=afresh.to_json(self.name))

    def left_over(self, blend: Blend | None, shuffle: Shuffle, point: Point, length: int) -> Ints:
        saved = _sorting_at(point)
        delivered = point.samples_delivered
        if saved.left_over:
            return saved.left_over.passed_over()
        if Chunks(saved.stretches, length).frontier(delivered) == delivered:
            return np.empty(0, np.int64)
        if blend is None:
            raise StateError(
                f"{_WITHIN_A_CHUNK}, and only the image sizes of all its datasets can tell which samples are left.",
                "Keep the dataset that is gone in the mix, with a weight of 0. Later checkpoints do not need it.",
            )
        obstacle = self._obstacle(blend, shuffle, point)
        if obstacle:
            raise _cannot_sort_again(obstacle, shuffle, point, length)
        order = self._order(blend, shuffle, point, self._sizes(blend, saved))
        return order.left_over(delivered, order.all_groups)

    def _obstacle(self, blend: Blend, shuffle: Shuffle, point: Point) -> str | None:
        """Says why sorting again would leave other samples over than it did when the state was saved."""
        saved = _sorting_at(point)
        delivered = point.samples_delivered
        sizes = self._sizes(blend, saved)
        order = self._order(blend, shuffle, point, sizes)
        lost = sizes.lost_shards()
        if lost and saved.left_over is None:
            samples = order.plan.samples(order.positions_in_play(delivered))
            for shard in sizes.shards_of(samples):
                if shard in lost:
                    return f"the image sizes that {shard.file.shown} gave are gone"
        if saved.digest and saved.digest != digest_of(order.left_over(delivered, order.shared_groups)):
            return "the images, or their columns width and height, have other sizes now"
        return None

    def _sizes(self, blend: Blend, saved: Sorting | None) -> ImageSizes:
        origins = None if saved is None else saved.sizes
        return ImageSizes(blend, self.source, exif_orientation=self.exif_orientation, saved=origins)

    def _order(self, blend: Blend, shuffle: Shuffle, point: Point, sizes: ImageSizes) -> SortedSteps:
        return SortedSteps(plan_epoch(blend, shuffle, point.epoch), _sorting_at(point).stretches, sizes.aspects)


def _sorting_at(point: Point) -> Sorting:
    assert point.rule_state
    return Sorting.from_json(point.rule_state, point.samples_delivered)


def _cannot_sort_again(obstacle: str, shuffle: Shuffle, point: Point, length: int) -> StateError:
    stretches = _sorting_at(point).stretches
    way_on = f"call set_epoch({point.epoch + 1})"
    if stretches[-1].start == 0 and not shuffle.offsets:  # A new loader would have made the same steps.
        frontier = Chunks(stretches, length).frontier(point.samples_delivered)
        way_on = (
            f"call seek({frontier // stretches[-1].global_batch}, epoch={point.epoch}) with the same seed and global "
            f"batch, which skips {frontier - point.samples_delivered:,} samples"
        )
    return StateError(
        f"{_WITHIN_A_CHUNK}, and they cannot be sorted the same way again: {obstacle}.",
        f"Open the data as it was. Or leave the state out, and {way_on}.",
    )
