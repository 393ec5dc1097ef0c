"""Making users' transforms repeatable, whichever generator they draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(key: int) -> None:
    random.seed(key)
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key)  # `torch.manual_seed` is far slower, and reseeds CUDA.


@contextmanager
def generators_restored() -> Iterator[None]:
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.default_generator.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.default_generator.set_state(cpu)
