"""Packing images into tar shards: not re-encoded, the same bytes every time, and whole or not at all."""

import json
import posixpath
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from streamdata.account import Harm, Reason
from streamdata.discovery.side_files import CLASS_NAMES
from streamdata.errors import DataError, StorageError
from streamdata.export.collection import Collection
from streamdata.export.parallel import chunked
from streamdata.export.pictures import Picture, is_image
from streamdata.formats.text import decode_file
from streamdata.order.hashing import Purpose, hash_words
from streamdata.order.permutation import permute
from streamdata.storage import partials
from streamdata.storage.files import locked

_ABSENT = "does not exist"
_TIME = 1  # Older webdataset takes 0 for "now".


@dataclass(frozen=True)
class Packed:
    samples: int
    shards: int
    skipped: list[tuple[str, str]]


def pack(collection: Collection, output: Path, shard_size: int, *, skip_missing: bool, seed: int | None) -> Packed:
    """With a seed, the images are shuffled."""
    pictures, skipped = _packable(collection, skip_missing)
    if not pictures:
        raise DataError(f"There is nothing to pack: {collection.account.where} has no images.")
    if seed is not None:
        order = permute(np.arange(len(pictures)), len(pictures), hash_words(Purpose.EXPORT, seed))
        pictures = [pictures[place] for place in order.tolist()]

    output = output.resolve()
    if output == Path.cwd():  # The shell would be left in the folder that was replaced.
        raise ValueError("pack makes its folder whole, so that cannot be the current one.\nName a new folder.")
    partial = partials.new_path(output.parent, f".{output.name}")
    output.parent.mkdir(parents=True, exist_ok=True)
    with locked(output.with_name(f".{output.name}.lock")):
        if output.exists() and not (output.is_dir() and not any(output.iterdir())):
            raise StorageError(f"{output} exists, and is not an empty folder.", "Remove it, or choose another.")
        partials.remove_abandoned(output.parent, f".{output.name}")
        partial.mkdir()
        try:
            sizes = _write(collection, pictures, partial, shard_size)
            partial.rename(output)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return Packed(len(pictures), len(sizes), skipped)


def _packable(collection: Collection, skip_missing: bool) -> tuple[list[Picture], list[tuple[str, str]]]:
    """Returns the pictures that are complete, and the path and the fault of each other. Settles the account."""
    account = collection.account
    account.refuse_certain_harm()
    needs_captions = any(picture.captions for picture in collection.pictures)
    pictures = []
    skipped = []
    for picture in collection.pictures:
        name, fault = _fault(collection, picture, needs_captions)
        if fault:
            skipped.append((str(collection.images / name), fault))
            account.leave(Reason(f"samples whose image {fault}", Harm.NONE), name)
        else:
            pictures.append(picture)
            account.use("samples")
            account.use("further images", len(picture.other_images))
    if skipped and not (skip_missing and pictures):
        path, fault = skipped[0]
        remedy = "Point --images at their folder" if fault == _ABSENT else "Complete the source"
        raise DataError(
            f"{path} {fault}; {len(skipped):,} of {len(collection.pictures):,} images cannot be packed.",
            f"{remedy}, or leave them out with --skip-missing.",
        )
    account.settle()
    return pictures, skipped


def _fault(collection: Collection, picture: Picture, needs_captions: bool) -> tuple[str, str | None]:
    """Returns the file that keeps a picture from being packed and why, or the picture's name and None."""
    for name in (picture.name, *picture.other_images.values()):
        if not (collection.images / name).is_file():
            return name, _ABSENT
    if collection.classes is not None and picture.label is None:
        return picture.name, "is in no class folder"
    if needs_captions and not picture.captions:
        return picture.name, "has no caption"
    return picture.name, None


def _write(collection: Collection, pictures: list[Picture], folder: Path, shard_size: int) -> dict[str, int]:
    from webdataset import TarWriter

    sizes = {}
    # In a .txt, several captions would be read as one long text.
    as_lists = any(len(picture.captions) > 1 for picture in pictures)
    with tqdm(total=len(pictures), unit=" images", disable=None) as progress:
        for number, chunk in enumerate(chunked(zip(pictures, _stems(pictures)), shard_size)):
            name = f"{number:05d}.tar"
            with open(folder / name, "wb") as file, TarWriter(file, encoder=False, mtime=_TIME) as writer:
                for picture, stem in chunk:
                    writer.write({"__key__": stem, **_members(collection, picture, as_lists)})
                    progress.update()
            sizes[name] = len(chunk)
    (folder / "sizes.json").write_text(json.dumps(sizes, indent=1))
    if collection.classes:
        (folder / CLASS_NAMES).write_text("".join(f"{name}\n" for name in collection.classes), "utf-8", "replace")
    return sizes


def _members(collection: Collection, picture: Picture, as_lists: bool) -> dict[str, bytes]:
    members = {_extension_of(picture.name): (collection.images / picture.name).read_bytes()}
    for field, name in picture.other_images.items():
        members[f"{field}.{_extension_of(name)}"] = (collection.images / name).read_bytes()
    if picture.label is not None:
        members["cls"] = str(picture.label).encode()
    if as_lists:
        members["json"] = json.dumps({"caption": picture.captions}).encode()
    elif picture.captions:
        members["txt"] = picture.captions[0].encode(errors="replace")
    if picture.json_file:
        path = collection.images / picture.json_file
        members["json"] = decode_file(path.read_bytes(), str(path), collection.encoding).encode()
    return members


def _extension_of(image: str) -> str:
    """Returns the usual extension for an odd one, since readers go by the bytes."""
    extension = image.rpartition(".")[2].lower()
    if extension in ("jpeg", "jfif") or not is_image(image):
        return "jpg"
    return extension


def _stems(pictures: list[Picture]) -> Iterator[str]:
    """Each file's own name, made unique, and free of the dots at which webdataset would split it."""
    turns: dict[str, int] = {}
    for picture in pictures:
        stem = plain = posixpath.splitext(posixpath.basename(picture.name))[0].replace(".", "_").lstrip("_") or "image"
        while stem in turns:
            turns[plain] += 1
            stem = f"{plain}-{turns[plain]}"
        turns[stem] = 1
        yield stem
