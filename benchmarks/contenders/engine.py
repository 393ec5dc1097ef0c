"""The main job, and a user's own transform under us and under torch."""

import io
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from PIL import Image

from benchmarks.contenders import SIZE, Job
from benchmarks.contenders.pillow import epochs_of, transform_for


class IndexedTars:
    """The best case for torch's `DataLoader`: it reads each sample by its offset, as we do."""

    def __init__(self, folder: str, transform: Any) -> None:
        self._transform = transform
        self._samples = []
        for path in sorted(Path(folder).glob("*.tar")):
            with tarfile.open(path) as archive:
                members = [(member.size, member.offset_data) for member in archive]
            descriptor = os.open(path, os.O_RDONLY)
            self._samples += [(descriptor, image, text) for image, text in zip(members[::2], members[1::2])]

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Any, str]:
        descriptor, image, text = self._samples[index]
        photo = Image.open(io.BytesIO(os.pread(descriptor, *image))).convert("RGB")
        return self._transform(photo), os.pread(descriptor, *text).decode()


def epochs(job: Job) -> Iterator[Any]:
    if job.options.get("loader") == "torch":
        yield from epochs_of(IndexedTars(job.source, transform_for(job.crop)), job, shuffle=True)
    import streamdata

    if job.options.get("loader") == "own transform":
        data = streamdata.open_dataset(job.source)
        transform = transform_for(job.crop)
        loader = streamdata.Loader(
            data, job.batch_size, image_transform=transform, num_workers=job.workers, persistent_workers=True
        )
    else:
        args = SimpleNamespace(data_root=None, data_name=job.source, input_size=SIZE, pin_mem=False)
        args.batch_size = job.batch_size
        args.num_workers = job.workers
        loader = streamdata.build_dataloader(args, 0, 1)
    while True:
        yield (batch[0] for batch in loader)
