"""Images in folders."""

import hashlib
import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from streamdata.errors import DataError, NotFoundError
from streamdata.formats.extensions import IMAGE_EXTENSIONS
from streamdata.storage.folder import LocalFolder


def is_image(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in IMAGE_EXTENSIONS


def list_files(root: Path) -> list[str]:
    if not root.is_dir():
        raise NotFoundError(f"There is no folder {root}.", "Check the path.")
    return sorted(LocalFolder(str(root)).list(None), key=posixpath.split)


class ClassFolders:
    """A folder of images for each class. Classes are numbered in sorted order, as `ImageFolder` does."""

    def __init__(self, root: Path, classes: Sequence[str] | None = None) -> None:
        self.root = root
        self._names = [name for name in list_files(root) if is_image(name) and "/" in name]
        if not self._names:
            raise NotFoundError(f"{root} has no class folders with images.", f"Expected {root}/<class>/<image>.jpg.")
        folders = [name.partition("/")[0] for name in self._names]
        self.classes = list(classes or sorted(set(folders)))
        labels = {name: label for label, name in enumerate(self.classes)}
        if unknown := set(folders) - set(labels):
            raise DataError(f"{root / min(unknown)} is not one of the training classes.", "Rename or remove it.")
        self.samples = [(os.path.join(root, name), labels[folder]) for name, folder in zip(self._names, folders)]

    def fingerprint(self) -> str:
        """Changes when any image is added, removed, moved or written to."""
        state = hashlib.blake2b(digest_size=16)
        for name, (path, label) in zip(self._names, self.samples):
            status = os.stat(path)
            state.update(os.fsencode(f"{name}\0{label}\0{status.st_size}\0{status.st_mtime_ns}\0"))
        return state.hexdigest()
