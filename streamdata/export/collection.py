"""What there is to pack: images with captions or labels, from each kind of source."""

import json
import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamdata.discovery.side_files import STATS
from streamdata.errors import ConfigError, NotFoundError, warn
from streamdata.export.caption_table import (
    CaptionedPath,
    Columns,
    NoColumns,
    no_columns,
    read_json_lines,
    read_record,
    read_table,
)
from streamdata.export.folders import MAY_HOLD_CAPTIONS, class_names, is_image, list_files, warn_of_unread_images
from streamdata.formats.extensions import CAPTION_EXTENSIONS
from streamdata.formats.text import decode_text

LARGEST_TABLE = 4 << 30

_METADATA_TABLES = ("metadata.jsonl", "metadata.csv")  # As in Hugging Face's image folders.


@dataclass
class Picture:
    name: str  # As the source has it: relative to the images' folder, or absolute.
    captions: list[str] = field(default_factory=list)
    label: int | None = None
    json_file: str | None = None  # Beside it, as img2dataset leaves one.


@dataclass
class Collection:
    images: Path
    pictures: list[Picture]
    classes: list[str] | None = None
    left_out: list[str] = field(default_factory=list)  # A folder's files that go into no sample.
    needs_captions: bool = True


def collect(source: Path, images: Path | None, columns: Columns) -> Collection:
    if source.is_dir():
        return _from_folder(source, columns)
    if not source.is_file():
        raise NotFoundError(f"There is no file or folder {source}.", "Check the path.")
    if source.suffix.lower() == ".json":
        return _from_json(_text_of(source), source, images, columns)
    return Collection(images or source.parent, _from_table(source, columns))


def _text_of(table: Path) -> str:
    if table.stat().st_size > LARGEST_TABLE:
        raise ConfigError(f"{table} is past the limit of {LARGEST_TABLE >> 30} GiB.", "Pack it in parts.")
    return decode_text(table.read_bytes(), str(table))


def _from_table(table: Path, columns: Columns) -> list[Picture]:
    read = read_json_lines if table.suffix.lower() in (".jsonl", ".ndjson") else read_table
    return _grouped(read(_text_of(table), table, columns), table, columns)


def _grouped(rows: Iterable[CaptionedPath], source: Path, columns: Columns) -> list[Picture]:
    """An image on several rows is one sample with several captions."""
    pictures: dict[str, Picture] = {}
    for path, caption in rows:
        name = path.replace("\\", "/")
        picture = pictures.setdefault(name, Picture(name))
        if caption and caption.strip():
            picture.captions.append(caption)
    if pictures and not any(picture.captions for picture in pictures.values()):
        raise no_columns(str(source), columns)
    return list(pictures.values())


def _from_folder(root: Path, columns: Columns) -> Collection:
    """Captions come from files beside the images, else from metadata tables. Failing those, folders are classes."""
    names = list_files(root)
    warn_of_unread_images(root, names)
    collection = Collection(root, [Picture(name) for name in names if is_image(name)])
    used = _read_caption_files(collection, names) or _read_metadata_tables(collection, names, columns)
    has_captions = bool(used)
    used |= _find_json_files(collection, names)
    collection.left_out = [name for name in names if name not in used and not is_image(name)]
    if has_captions:
        return collection
    is_flat = not any("/" in picture.name for picture in collection.pictures)
    is_from_img2dataset = any(name.endswith(STATS) and name[0].isdigit() for name in names)
    if used and (is_flat or is_from_img2dataset):
        collection.needs_captions = False
    elif is_flat:
        raise NotFoundError(f"{root} has neither images with caption files (a.jpg, a.txt) nor class folders.")
    else:
        _label_by_folder(collection, names)
    return collection


def _files_beside(pictures: list[Picture], names: list[str], extensions: Sequence[str]) -> list[tuple[Picture, str]]:
    """For `a.jpg`, that is `a.txt` or `a.jpg.txt`."""
    by_stem = {}
    for name in names:
        stem, extension = posixpath.splitext(name)
        if extension.lower() in extensions:
            by_stem[stem] = name
    pairs = []
    for picture in pictures:
        beside = by_stem.get(posixpath.splitext(picture.name)[0]) or by_stem.get(picture.name)
        if beside:
            pairs.append((picture, beside))
    return pairs


def _read_caption_files(collection: Collection, names: list[str]) -> set[str]:
    """Like the next two, it returns the files that it used."""
    root = collection.images
    pairs = _files_beside(collection.pictures, names, CAPTION_EXTENSIONS)
    for picture, name in pairs:
        text = decode_text((root / name).read_bytes(), str(root / name), once_for=f"cp1252 {root}")
        picture.captions = [text.replace("\r\n", "\n").rstrip("\n")]
    return {name for _, name in pairs}


def _find_json_files(collection: Collection, names: list[str]) -> set[str]:
    if any(len(picture.captions) > 1 for picture in collection.pictures):
        return set()  # The samples' JSON will hold their lists of captions.
    pairs = _files_beside(collection.pictures, names, [".json"])
    for picture, name in pairs:
        picture.json_file = name
    return {name for _, name in pairs}


def _read_metadata_tables(collection: Collection, names: list[str], columns: Columns) -> set[str]:
    """A table names images relative to its own folder."""
    pictures = {picture.name: picture for picture in collection.pictures}
    used = set()
    for name in names:
        if posixpath.basename(name).lower() not in _METADATA_TABLES:
            continue
        try:
            listed = _from_table(collection.images / name, columns)
        except NoColumns:
            if posixpath.dirname(name) or any("/" in image for image in pictures):
                continue  # It may describe class folders.
            raise
        for row in listed:
            image = posixpath.normpath(posixpath.join(posixpath.dirname(name), row.name))
            pictures.setdefault(image, Picture(image)).captions += row.captions
        used.add(name)
    if len(used) > 1:
        warn(
            f"{collection.images} has {len(used):,} tables ({', '.join(sorted(used)[:3])}), whose images are packed "
            "together. If they are splits, pack each folder by itself."
        )
    collection.pictures = list(pictures.values())
    return used


def _label_by_folder(collection: Collection, names: list[str]) -> None:
    root = collection.images
    collection.classes = class_names(root, names)
    suspects = [name for name in collection.left_out if name.lower().endswith(MAY_HOLD_CAPTIONS)]
    if suspects:
        doubt = f"No image in {root} has a caption file beside it, and {suspects[0]} is not read."
        remedy = "If the captions are in a table or in COCO's JSON, pack that file."
        if len(collection.classes) == 1:
            raise ConfigError(doubt, remedy)
        warn(f"{doubt} The folders are taken for classes. {remedy}")
    labels = {name: label for label, name in enumerate(collection.classes)}
    for picture in collection.pictures:
        picture.label = labels.get(picture.name.partition("/")[0])


def _from_json(text: str, source: Path, images: Path | None, columns: Columns) -> Collection:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{source} is not JSON: {error}.", "A file with an object on each line is named .jsonl."
        ) from None
    if isinstance(document, list):
        rows = (
            row for at, record in enumerate(document) for row in read_record(record, f"{source}, item {at}", columns)
        )
        return Collection(images or source.parent, _grouped(rows, source, columns))
    # COCO unpacks to annotations/captions_val2017.json beside val2017/.
    split, above = source.stem.rpartition("_")[2], source.absolute().parent.parent
    guesses = (above / split, above / "images" / split, source.parent / split)
    folder = images or next((guess for guess in guesses if guess.is_dir()), source.parent)
    return Collection(folder, _from_coco(document, source))


def _from_coco(document: Any, source: Path) -> list[Picture]:
    try:
        pictures: dict[Any, Picture] = {}
        for image in document["images"]:
            first = pictures.setdefault(image["id"], Picture(image["file_name"]))
            if first.name != image["file_name"]:
                raise ConfigError(
                    f"In {source}, {first.name} and {image['file_name']} both have the id {image['id']!r}.",
                    "Give each image its own, so that their captions can be told apart.",
                )
        for annotation in document["annotations"]:
            caption = annotation["caption"]
            if caption is not None and caption.strip():
                pictures[annotation["image_id"]].captions.append(caption.strip())
        return sorted(pictures.values(), key=lambda picture: picture.name)
    except (KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{source} is not COCO's caption annotations: {error!r}.", "Pass a file such as captions_val2017.json."
        ) from None
