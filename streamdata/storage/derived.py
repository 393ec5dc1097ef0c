"""Files in the user's cache that are worked out from others: once for a node, and named by what they depend on."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from streamdata.storage.files import cache_home, digest, locked, make_cache_folder, map_file, write_whole

VERSION = 2


def derived_path(*inputs: object) -> Path:
    key = digest(*inputs)
    return cache_home().absolute() / f"columns-v{VERSION}" / key[:2] / key[2:]


def derive(path: Path, write: Callable[[BinaryIO], object]) -> memoryview:
    """Maps the file, after writing it if nobody has. Of processes that ask together, one writes and the rest wait."""
    with suppress(FileNotFoundError):
        return mapped(path)
    make_cache_folder(path.parent)
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            with write_whole(path, keeps=path.exists) as file:
                write(file)
    return mapped(path)


def mapped(path: Path) -> memoryview:
    with open(path, "rb") as file:
        return map_file(file)
