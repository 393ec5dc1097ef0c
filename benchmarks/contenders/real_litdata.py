"""litdata on its own format, with torchvision's transforms on the tensors that it decodes.

Run as a script, this rewrites a folder of tars in that format.
"""

import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache
from torchvision.io import decode_jpeg

from benchmarks.contenders import Job, recipes


class _Samples(StreamingDataset):
    def __init__(self, folder: str, recipe: str) -> None:
        super().__init__(folder, shuffle=True)
        self._prepare = recipes.Preparation(recipe, recipes.for_tensors(recipe))

    def __getitem__(self, index: Any) -> Any:
        data, caption = super().__getitem__(index)
        return self._prepare(decode_jpeg(torch.frombuffer(bytearray(data), dtype=torch.uint8), "RGB"), caption)


def epochs(job: Job) -> Iterator[Any]:
    samples = _Samples(job.source, job.options["recipe"])
    loader = StreamingDataLoader(samples, batch_size=job.batch_size, num_workers=job.workers)
    while True:
        yield (batch[0] for batch in loader)


if __name__ == "__main__":
    source, destination = sys.argv[1:]
    Path(destination).mkdir()
    cache = Cache(destination, chunk_bytes="64MB")
    written = 0
    for path in sorted(Path(source).glob("*.tar")):
        with tarfile.open(path) as shard:
            contents = [shard.extractfile(member).read() for member in shard]
        for image, caption in zip(contents[::2], contents[1::2]):
            cache[written] = (image, caption.decode())
            written += 1
    cache.done()
    cache.merge()
