"""Packing images into tar shards: not re-encoded, the same bytes every time, and whole or not at all."""

import json
import posixpath
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from streamdata.discovery.side_files import CLASS_NAMES
from streamdata.errors import DataError, StorageError
from streamdata.export.collection import Collection, Picture
from streamdata.export.folders import is_image
from streamdata.export.parallel import chunked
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
    faults = [(picture, _fault(collection, picture)) for picture in collection.pictures]
    skipped = [(str(collection.images / picture.name), fault) for picture, fault in faults if fault]
    pictures = [picture for picture, fault in faults if not fault]
    if skipped and not (skip_missing and pictures):
        remedy = "Point --images at their folder" if skipped[0][1] == _ABSENT else "Complete the source"
        raise DataError(
            f"{skipped[0][0]} {skipped[0][1]}; {len(skipped):,} of {len(faults):,} images cannot be packed.",
            f"{remedy}, or leave them out with --skip-missing.",
        )
    if not pictures:
        raise DataError("There is nothing to pack: the source lists no images.")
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


def _fault(collection: Collection, picture: Picture) -> str | None:
    if not (collection.images / picture.name).is_file():
        return _ABSENT
    if collection.needs_captions and not picture.captions and picture.label is None:
        return "is in no class folder" if collection.classes else "has no caption"
    return None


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
    # Readers go by the bytes, so an image with an odd extension can take the usual one.
    extension = picture.name.rpartition(".")[2].lower() if is_image(picture.name) else "jpg"
    members = {"jpg" if extension in ("jpeg", "jfif") else extension: (collection.images / picture.name).read_bytes()}
    if picture.label is not None:
        members["cls"] = str(picture.label).encode()
    elif as_lists:
        members["json"] = json.dumps({"caption": picture.captions}).encode()
    elif picture.captions:
        members["txt"] = picture.captions[0].encode(errors="replace")
    if picture.json_file:
        members["json"] = (collection.images / picture.json_file).read_bytes()
    return members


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
