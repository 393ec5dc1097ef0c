"""Images in folders."""

import hashlib
import os
import posixpath
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from streamdata.errors import DataError, NotFoundError, warn
from streamdata.formats.extensions import CAPTION_EXTENSIONS, IMAGE_EXTENSIONS
from streamdata.storage.folder import LocalFolder, is_hidden

MAY_HOLD_CAPTIONS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", *CAPTION_EXTENSIONS)

_UNREAD_IMAGE_EXTENSIONS = (".heic", ".heif", ".jxl", ".jp2", ".svg", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw")


def is_image(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in IMAGE_EXTENSIONS


def list_files(root: Path) -> list[str]:
    if not root.is_dir():
        raise NotFoundError(f"There is no folder {root}.", "Check the path.")
    return sorted(LocalFolder(str(root)).list(None), key=posixpath.split)


def count_by_extension(names: Sequence[str]) -> dict[str, int]:
    extensions = Counter(posixpath.splitext(name)[1].lower() or "without extension" for name in names)
    return dict(extensions.most_common())


def describe_files(names: Sequence[str]) -> str:
    """As in "5 file(s): 3 .heic, 2 .jxl, such as a.heic"."""
    counts = ", ".join(f"{count:,} {extension}" for extension, count in count_by_extension(names).items())
    return f"{len(names):,} file(s): {counts}, such as {names[0]}"


def warn_of_unread_images(root: Path, names: Sequence[str]) -> None:
    unread = [name for name in names if name.lower().endswith(_UNREAD_IMAGE_EXTENSIONS)]
    if unread:
        warn(
            f"{root} has images in formats that are not read, which are left out. They are {describe_files(unread)}. "
            "Convert them to JPEG or PNG."
        )


def class_names(root: Path, names: Sequence[str]) -> list[str]:
    """The folders in `root`, sorted. One without images keeps its number, unless it holds annotations."""
    with_images = set()
    with_annotations = set()
    for name in names:
        folder, _, rest = name.partition("/")
        if is_image(rest):
            with_images.add(folder)
        elif rest.lower().endswith(MAY_HOLD_CAPTIONS):
            with_annotations.add(folder)
    empty = []
    for path in sorted(root.iterdir()):
        is_accounted_for = path.name in with_images or path.name in with_annotations
        if not is_accounted_for and path.is_dir() and not is_hidden(path.name) and path.name != "lost+found":
            empty.append(path.name)
    if empty:
        warn(
            f"{len(empty):,} class folder(s) hold no image, such as {root / empty[0]}. Each keeps its label, so "
            "that the later classes keep theirs. If it is no class, remove it."
        )
    return sorted([*with_images, *empty])


class ClassFolders:
    """A folder of images for each class. Classes are numbered in sorted order, as `ImageFolder` does."""

    def __init__(self, root: Path, classes: Sequence[str] | None = None) -> None:
        self.root = root
        files = list_files(root)
        warn_of_unread_images(root, files)
        self._names = [name for name in files if is_image(name) and "/" in name]
        if not self._names:
            raise NotFoundError(f"{root} has no class folders with images.", f"Expected {root}/<class>/<image>.jpg.")
        folders = [name.partition("/")[0] for name in self._names]
        self.classes = list(classes or class_names(root, files))
        labels = {name: label for label, name in enumerate(self.classes)}
        unknown = set(folders) - set(labels)
        if unknown:
            raise DataError(f"{root / min(unknown)} is not one of the training classes.", "Rename or remove it.")
        self.samples = [(os.path.join(root, name), labels[folder]) for name, folder in zip(self._names, folders)]

    def fingerprint(self) -> str:
        """Changes when any image is added, removed, moved or written to."""
        state = hashlib.blake2b(digest_size=16)
        for name, (path, label) in zip(self._names, self.samples):
            status = os.stat(path)
            state.update(os.fsencode(f"{name}\0{label}\0{status.st_size}\0{status.st_mtime_ns}\0"))
        return state.hexdigest()
