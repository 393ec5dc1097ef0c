"""The callback that pyproject.toml's entry points add to every Lightning `Trainer`.

It also reaches programs that use no loader of ours, so it imports the engine only if the program has.
"""

import sys
from importlib import import_module
from typing import Any


def for_lightning() -> Any:
    return _callback("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    return _callback("pytorch_lightning")


def _callback(package: str) -> Any:
    """Builds the callback on the classes of `package`, since each of Lightning's two packages takes only its own."""
    callback_class: Any = import_module(package).Callback
    combined_loader_class = import_module(f"{package}.utilities").CombinedLoader

    class StreamdataResume(callback_class):  # type: ignore[misc]
        def on_train_start(self, trainer: Any, module: Any) -> None:
            if "streamdata.loading.loader" not in sys.modules:
                return
            from streamdata.loading.trainers import align_lightning

            align_lightning(trainer, combined_loader_class(trainer.train_dataloader).flattened)

        def __reduce__(self) -> tuple[Any, ...]:
            """Lets `ddp_spawn` pickle the trainer, though this class is local."""
            return _callback, (package,)

    return StreamdataResume()
