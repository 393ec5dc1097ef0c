"""`streamdata export-ffcv`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from streamdata.cli.common import dataset_of, workers_of
from streamdata.cli.report import Report
from streamdata.discovery.location import TAR_NAME
from streamdata.export.ffcv import write_ffcv_dataset
from streamdata.export.folders import ClassFolders, list_files
from streamdata.storage.sizes import show_size

_SETTINGS = (
    "write_mode",
    "max_resolution",
    "jpeg_quality",
    "compress_probability",
    "smart_threshold",
    "keep_jpeg",
    "skip_bad",
)


def run(args: Namespace) -> Report:
    if TAR_NAME.fullmatch(args.output):  # As when a shell expands *.tar, and the output was forgotten.
        raise ValueError(f"The last argument is the file to write, and {args.output} is named like a shard.")
    settings = {name: getattr(args, name) for name in _SETTINGS}
    export = write_ffcv_dataset(**_source_of(args), write_path=args.output, num_workers=workers_of(args), **settings)
    size, skipped = export.path.stat().st_size, [bad._asdict() for bad in export.skipped]
    facts = {"output": str(export.path), "samples": export.samples, "bytes": size, "skipped": skipped}
    return Report(
        facts, [f"Wrote {export.samples:,} samples to {export.path}, {show_size(size)}; skipped {len(skipped):,}."]
    )


def _source_of(args: Namespace) -> dict[str, Any]:
    if args.root or args.split or args.registry:
        return {"dataset": dataset_of(args)}
    folder = Path(args.dataset[0])
    if len(args.dataset) == 1 and folder.is_dir() and not any(map(TAR_NAME.fullmatch, list_files(folder))):
        return {"dataset": ClassFolders(folder)}
    return {"remote": args.dataset}
