"""Runs one contender for ever, and logs the time and size of each batch."""

import json
import sys
import time
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.contenders import Job

if __name__ == "__main__":
    module, job, log_path = (
        import_module(f"benchmarks.contenders.{sys.argv[1]}"),
        Job(**json.loads(sys.argv[2])),
        sys.argv[3],
    )
    with open(log_path, "w", buffering=1) as log:

        def deliver(images: Any) -> None:
            if not job.shuffle:  # Only its pixels are wanted.
                np.save(f"{log_path}.npy", np.asarray(images, np.float32))
            print(time.monotonic(), len(images), file=log)

        print(time.monotonic(), 0, file=log)
        if hasattr(module, "drive"):
            module.drive(job, deliver)
        for epoch in module.epochs(job):
            for images in epoch:
                deliver(images)
                while not job.shuffle:
                    time.sleep(1)
                del images
