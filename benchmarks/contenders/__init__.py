"""One module for each loader that is timed. Each runs in a process and an environment of its own.

A module has `epochs(job)`, which yields an iterable of image batches for each epoch.
"""

from dataclasses import dataclass, field
from typing import Any

SIZE = 224
MEAN = (0.48145466, 0.4578275, 0.40821073)
STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass
class Job:
    source: str
    workers: int
    crop: str = "center"  # Or "random": a random resized crop and a flip.
    batch_size: int = 128
    shuffle: bool = True
    options: dict[str, Any] = field(default_factory=dict)
