"""What there is to pack: images with captions or labels, from each kind of source."""

import json
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamdata.errors import ConfigError, NotFoundError, warn
from streamdata.export.caption_table import Columns, Row, no_columns, read_json_lines, read_record, read_table
from streamdata.export.folders import ClassFolders, is_image, list_files
from streamdata.formats.extensions import CAPTION_EXTENSIONS
from streamdata.formats.text import decode_text

LARGEST_TABLE = 4 << 30

_MAY_HOLD_CAPTIONS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", *CAPTION_EXTENSIONS)


@dataclass
class Picture:
    name: str  # As the source has it: relative to the images' folder, or absolute.
    captions: list[str] = field(default_factory=list)
    label: int | None = None


@dataclass
class Collection:
    images: Path
    pictures: list[Picture]
    classes: list[str] | None = None


def collect(source: Path, images: Path | None, columns: Columns) -> Collection:
    if source.is_dir():
        return _from_folder(source)
    if not source.is_file():
        raise NotFoundError(f"There is no file or folder {source}.", "Check the path.")
    if source.stat().st_size > LARGEST_TABLE:
        raise ConfigError(f"{source} is past the limit of {LARGEST_TABLE >> 30} GiB.", "Pack it in parts.")
    text = decode_text(source.read_bytes(), str(source))
    if source.suffix.lower() == ".json":
        return _from_json(text, source, images, columns)
    read = read_json_lines if source.suffix.lower() in (".jsonl", ".ndjson") else read_table
    return Collection(images or source.parent, _grouped(read(text, source, columns), source, columns))


def _grouped(rows: Iterable[Row], source: Path, columns: Columns) -> list[Picture]:
    """An image on several rows is one sample with several captions."""
    pictures: dict[str, Picture] = {}
    for path, caption in rows:
        name = path.replace("\\", "/")
        pictures.setdefault(name, Picture(name)).captions.extend([caption] if caption and caption.strip() else [])
    if pictures and not any(picture.captions for picture in pictures.values()):
        raise no_columns(str(source), columns)
    return list(pictures.values())


def _from_folder(root: Path) -> Collection:
    names = list_files(root)
    captions = {
        stem: stem + extension
        for stem, extension in map(posixpath.splitext, names)
        if extension.lower() in CAPTION_EXTENSIONS
    }
    pictures = [Picture(name) for name in names if is_image(name)]
    for picture in pictures:
        if name := captions.get(posixpath.splitext(picture.name)[0]) or captions.get(picture.name):
            text = decode_text((root / name).read_bytes(), str(root / name), once_for=f"cp1252 {root}")
            picture.captions = [text.replace("\r\n", "\n").rstrip("\n")]
    if any(picture.captions for picture in pictures):
        return Collection(root, pictures)
    if not any("/" in picture.name for picture in pictures):
        raise NotFoundError(f"{root} has neither images with caption files (a.jpg, a.txt) nor class folders.")
    classes = ClassFolders(root).classes
    if suspect := next((name for name in names if name.lower().endswith(_MAY_HOLD_CAPTIONS)), None):
        doubt = f"No image in {root} has a caption file beside it, and {suspect} is not read."
        remedy = "If the captions are in a table or in COCO's JSON, pack that file."
        if len(classes) == 1:
            raise ConfigError(f"{doubt}", f"{remedy}")
        warn(f"{doubt} The folders are taken for classes. {remedy}")
    labels = {name: label for label, name in enumerate(classes)}
    for picture in pictures:
        picture.label = labels.get(picture.name.partition("/")[0])
    return Collection(root, pictures, classes)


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
        pictures = {image["id"]: Picture(image["file_name"]) for image in document["images"]}
        for annotation in document["annotations"]:
            pictures[annotation["image_id"]].captions.append(annotation["caption"].strip())
        return sorted(pictures.values(), key=lambda picture: picture.name)
    except (KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{source} is not COCO's caption annotations: {error!r}.", "Pass a file such as captions_val2017.json."
        ) from None
