"""`streamdata pack`."""

from argparse import Namespace
from pathlib import Path

from streamdata.cli.report import Report
from streamdata.discovery.registry import load_registry
from streamdata.errors import suggest
from streamdata.export.caption_table import CAPTION_NAMES, PATH_NAMES, Columns
from streamdata.export.collection import Collection, collect_folder, collect_table
from streamdata.export.shards import pack
from streamdata.storage.urls import is_url


def run(args: Namespace) -> Report:
    output = _output_of(args)
    collection = _collection_of(args)
    seed = args.seed
    if args.shuffle and seed is None:
        seed = 0
    packed = pack(collection, output, args.shard_size, skip_missing=args.skip_missing, seed=seed)

    lines = [f"skipped: {path} {cause}" for path, cause in packed.skipped]
    lines += collection.account.lines()
    what = f"samples of {len(collection.classes):,} classes" if collection.classes else "samples"
    lines.append(f"Packed {packed.samples:,} {what} into {packed.shards:,} shard(s) in {output}.")
    if collection.classes and packed.shards > 1 and seed is None:
        lines.append("The shards are sorted by class. To stream them for training, pack with --shuffle.")
    facts = {
        "output": str(output),
        "samples": packed.samples,
        "shards": packed.shards,
        "skipped": [{"image": path, "cause": cause} for path, cause in packed.skipped],
        "account": collection.account.facts(),
    }
    return Report(facts, lines)


def _collection_of(args: Namespace) -> Collection:
    columns = Columns(
        (args.path_column,) if args.path_column else PATH_NAMES,
        (args.caption_column,) if args.caption_column else CAPTION_NAMES,
    )
    source = Path(args.source)
    if source.is_dir():
        if args.images:
            raise ValueError(f"--images goes with a table, and {source} is a folder. Name the table as the source.")
        return collect_folder(
            source,
            columns,
            split=args.split,
            class_level=args.class_level,
            skip_unread=args.skip_missing,
            encoding=args.encoding,
        )
    if args.class_level is not None:
        raise ValueError(f"--class-level goes with a folder, and {source} is none.")
    return collect_table(source, Path(args.images) if args.images else None, columns, args.split, args.encoding)


def _output_of(args: Namespace) -> Path:
    folder = args.output
    if args.root:
        roots = {name: entry.root for name, entry in load_registry(args.registry).items() if entry.root}
        if not (folder := roots.get(args.output.lower())):
            raise ValueError(f"With --root, the output is a name in the registry. {suggest(args.output, roots)}")
    if is_url(args.root or "") or is_url(folder):
        raise ValueError("pack writes to a local folder. Upload the shards from there.")
    return Path(args.root or "").expanduser() / Path(folder).expanduser()
