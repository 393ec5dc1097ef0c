"""`streamdata check`."""

import warnings
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

from streamdata.cli.common import for_each_shard, listings_of
from streamdata.cli.report import Report
from streamdata.datasets.source import read_rows
from streamdata.errors import MissingFieldError, SampleError, ShardError
from streamdata.export.parallel import chunked
from streamdata.formats.images import decode_image
from streamdata.shards import tar
from streamdata.shards.grouping import group
from streamdata.shards.index import current_table
from streamdata.shards.shard import Shard
from streamdata.shards.tar_shard import TarShard
from streamdata.storage.cache import Cache


@dataclass
class Findings:
    shards: int = 0
    samples: int = 0
    damaged_shards: list[dict[str, str]] = field(default_factory=list)
    bad_samples: list[dict[str, str]] = field(default_factory=list)
    not_samples: list[str] = field(default_factory=list)
    unterminated_shards: list[str] = field(default_factory=list)

    def add(self, other: "Findings") -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value


def run(args: Namespace) -> Report:
    total = Findings()
    for found, places in listings_of(args, use_index=True):
        shards = []
        for name in found.names:
            try:
                shards.append(found.shard(name, places, Cache()))
            except ShardError as error:
                total.add(_damaged(found.folder.show(name), error))
        named = {"image", *(name for name, place in places._asdict().items() if place)}
        for findings in _check_together(args, shards, named):
            total.add(findings)

    lines = [f"not a sample, for it has no image: {name}" for name in total.not_samples]
    lines += [f"no end-of-archive blocks, so it may be cut off: {name}" for name in total.unterminated_shards]
    lines += [f"bad sample: {bad['key']}: {bad['cause']}" for bad in total.bad_samples]
    lines += [f"damaged shard: {damaged['cause']}" for damaged in total.damaged_shards]
    lines.append(
        f"Checked {total.samples:,} samples in {total.shards:,} shards: "
        f"{len(total.bad_samples):,} bad, and {len(total.damaged_shards):,} damaged shard(s)."
    )
    return Report(asdict(total), lines, found_faults=bool(total.bad_samples or total.damaged_shards))


def _check_together(args: Namespace, shards: Sequence[Shard], required: set[str]) -> list[Findings]:
    """A field that a whole shard does without is a fault only if another shard has it."""
    results = dict(zip(shards, for_each_shard(args, partial(_check, required), shards)))
    required = required.union(*(present for _, present in results.values()))
    if doubtful := [shard for shard, (findings, present) in results.items() if findings.samples and required - present]:
        results.update(zip(doubtful, for_each_shard(args, partial(_check, required), doubtful)))
    return [findings for findings, _ in results.values()]


def _check(required: set[str], shard: Shard) -> tuple[Findings, set[str]]:
    """Also gives the fields that the shard was checked for."""
    findings, shown = Findings(shards=1), shard.file.shown
    try:
        with shard.file.open() as local:
            if isinstance(shard, TarShard):
                archive = tar.scan(local.fileno(), shown)
                grouping = group(archive.members)
                findings.not_samples = [f"{shown}/{name}" for name in grouping.strays]
                findings.unterminated_shards = [] if archive.is_terminated else [shown]
                if not shard.stored and (not shard.claim or current_table(shard.file)):
                    shard.count_by_scanning()
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # What it warns of is in the findings.
                    shard.table()
                shard.check_count(len(grouping.samples))
            findings.samples = shard.count
            findings.bad_samples, present = _bad_samples(shard, required)
    except ShardError as error:
        return _damaged(shown, error), set()
    return findings, present


def _bad_samples(shard: Shard, required: set[str]) -> tuple[list[dict[str, str]], set[str]]:
    causes: dict[int, SampleError] = {}
    present = set()
    for name in ("label", "text", "image"):
        errors = {}
        for rows in chunked(range(shard.count), 64):
            for row, (_, values) in zip(rows, read_rows([(shard, row) for row in rows], (name,), by_range=False)):
                try:
                    if isinstance(values, SampleError):
                        raise values
                    if name == "image":
                        decode_image(values[0])
                except SampleError as error:
                    errors[row] = error.with_traceback(None)
        if name in required or _has_field(shard, name, errors):
            causes |= errors
            present.add(name)
    return [{"key": shard.key(row), "cause": str(causes[row])} for row in sorted(causes)], present


def _has_field(shard: Shard, name: str, errors: dict[int, SampleError]) -> bool:
    unreadable = [row for row, error in errors.items() if not isinstance(error, MissingFieldError)]
    if name == "label" and not any(".cls" in map(str.lower, shard.fields(row)) for row in unreadable):
        return shard.count - len(errors) > len(unreadable)  # In JSON, one that is seldom a number is metadata.
    return len(errors) - len(unreadable) < shard.count


def _damaged(shown: str, error: ShardError) -> Findings:
    return Findings(shards=1, damaged_shards=[{"shard": shown, "cause": str(error).partition("\n")[0]}])
