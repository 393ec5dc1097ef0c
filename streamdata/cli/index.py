"""`streamdata index`."""

from argparse import Namespace
from contextlib import suppress
from itertools import chain
from pathlib import Path

from streamdata.cli.common import for_each_shard, listings_of
from streamdata.cli.report import Report
from streamdata.discovery.listing import ShardListing
from streamdata.discovery.location import FFCV_NAME, TAR_NAME
from streamdata.errors import ConfigError, ShardError
from streamdata.shards.index import current_table
from streamdata.shards.shard import Shard
from streamdata.shards.stored_index import FILE_NAME, Row, StoredIndex, write_index
from streamdata.shards.table import Table
from streamdata.storage.cache import Cache


def run(args: Namespace) -> Report:
    if any(kind.fullmatch(args.output or "") for kind in (TAR_NAME, FFCV_NAME)):
        raise ValueError(f"--output is the index to write, and {args.output} is named like a shard.")
    listings = list(listings_of(args, use_index=False))
    if args.output and len(listings) > 1:
        raise ValueError("--output takes the shards of one folder.")
    if args.store and any(found.folder.is_remote for found, _ in listings):
        raise ValueError(
            f"--store writes to local folders. Use --output {FILE_NAME}, and upload that beside the shards."
        )

    damaged, stored, shard_count, samples, scanned = [], [], 0, 0, 0
    for found, entry in listings:
        shards, faults = [], []
        for name in found.names:
            try:
                shards += [shard for shard in [found.shard(name, entry.rule, Cache())] if shard.is_tar]
            except ShardError as error:
                faults.append(str(error))
        results = for_each_shard(args, _index, shards)
        faults += [result for result in results if isinstance(result, str)]
        done = {shard: result for shard, result in zip(shards, results) if not isinstance(result, str)}
        shard_count += len(done)
        samples += sum(row.counts.under(entry.rule) for row, _ in done.values())
        scanned += sum(is_new for _, is_new in done.values())
        damaged += faults
        # An index that lacked a damaged shard would hide it from those who cannot list the folder.
        targets = [found.folder.identify(FILE_NAME)] * args.store + [args.output] * bool(args.output)
        for target in targets if shards and not faults else ():
            _store(Path(target), found, {shard: row for shard, (row, _) in done.items()})
            stored.append(target)

    facts = {"shards": shard_count, "samples": samples, "scanned": scanned, "stored": stored, "damaged": damaged}
    lines = [*damaged, f"Indexed {samples:,} samples in {shard_count:,} shards; {scanned:,} needed scanning."]
    lines += [f"Wrote {path}." for path in stored]
    if damaged and (args.store or args.output):
        lines.append("No index is stored for a folder with damaged shards.")
    return Report(facts, lines, found_faults=bool(damaged))


def _index(shard: Shard) -> tuple[Row, bool] | str:
    """The shard's row and whether it had to be scanned, or what is wrong with it."""
    try:
        is_new = current_table(shard.file) is None
        table = _scanned_table(shard)
    except ShardError as error:
        return str(error)
    return Row.of(table), is_new


def _scanned_table(shard: Shard) -> Table:
    shard.scan()
    table = current_table(shard.file)
    assert table
    return table


def _store(path: Path, found: ShardListing, rows: dict[Shard, Row]) -> None:
    """Keeps what an earlier index has of the folder's other shards, such as another split."""
    new = {shard.file.name: shard for shard in rows}
    earlier, kept = None, {}
    if FILE_NAME in (found.listing or ()):
        with suppress(ConfigError):
            earlier = StoredIndex(found.folder, FILE_NAME)
            kept = {name: row for name, row in earlier.rows.items() if name not in new and _exists(found, name)}
    tables = chain((earlier.table(name) for name in kept if earlier), map(_scanned_table, new.values()))
    write_index(path, kept | {name: rows[shard] for name, shard in new.items()}, tables)


def _exists(found: ShardListing, name: str) -> bool:
    try:
        found.file(name, Cache())
    except ShardError:
        return False
    return True
