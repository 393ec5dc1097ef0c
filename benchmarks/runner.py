"""Runs one contender for ever, and logs the time and size of each batch."""

import json
import sys
import time
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.contenders import Job

if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[2]))
    log_path = sys.argv[3]
    if "installed_in" in job.options:  # Another release of streamdata.
        sys.path.insert(0, job.options["installed_in"])
        assert str(import_module("streamdata").__file__).startswith(job.options["installed_in"])
    module = import_module(f"benchmarks.contenders.{sys.argv[1]}")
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
