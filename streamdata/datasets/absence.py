"""Telling a field that a few samples lack from one that the dataset does not have."""

import numpy as np

from streamdata.datasets.source import Source, read_rows
from streamdata.errors import DataError, MissingFieldError
from streamdata.shards.shard import Shard
from streamdata.shards.skipped_shard import SkippedShard

_SHARDS, _SAMPLES_IN_EACH = 8, 256


def require_field(source: Source, field: str, lacking: Shard) -> None:
    """Looks for `field` in the shard where it was just missed, then in a spread of others."""
    filled = [shard for shard in source.shards if shard.count and not isinstance(shard, SkippedShard)]
    present: set[str] = set()
    for shard in [lacking, *(filled[at] for at in _spread(len(filled), _SHARDS))]:
        for row in _spread(shard.count, _SAMPLES_IN_EACH):
            [(_, values)] = read_rows([(shard, row)], (field,), by_range=True)
            if not isinstance(values, MissingFieldError):
                return
            present.update(shard.fields(row))
    raise DataError(
        f"No sample of {lacking.file.folder.show()} that was looked at has the field {field!r}. "
        f"The fields present are: {', '.join(sorted(present))}.",
        "Ask for others with fields=, or say in the registry which member holds it.",
    )


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
