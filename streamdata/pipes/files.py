"""The start of the chain: listing files, opening them, and walking tars."""

import io
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

from streamdata.discovery.catalog import PathLike
from streamdata.discovery.listing import ShardListing, list_shards
from streamdata.discovery.location import parse_location
from streamdata.errors import NotFoundError
from streamdata.order.hashing import Purpose, hash_words
from streamdata.order.permutation import permute
from streamdata.pipes.adoption import adopt
from streamdata.pipes.chain import Pipe, ShardingFilter, Shuffler
from streamdata.pipes.request import Request
from streamdata.shards import tar
from streamdata.storage.cache import Cache, cache_or_default
from streamdata.storage.stored_file import StoredFile
from streamdata.storage.urls import split_locations


class ListedPath(str):
    """A path or URL without its secrets, which remembers where it was found and how to read it."""

    found: ShardListing
    name: str
    cache: Cache

    @classmethod
    def of(cls, found: ShardListing, name: str, cache: Cache, *, absolute: bool = False) -> "ListedPath":
        path = cls(found.folder.identify(name) if absolute else found.folder.show(name))
        path.found, path.name, path.cache = found, name, cache
        path.file()  # Raises if it is missing.
        return path

    def file(self) -> StoredFile:
        return self.found.file(self.name, self.cache)


def expanded(path: PathLike) -> list[ListedPath]:
    """A folder, glob or range stands for all its shards."""
    if isinstance(path, ListedPath):
        return [path]
    found, cache = list_shards(parse_location(os.fspath(path), {}), None), Cache()
    return [ListedPath.of(found, name, cache) for name in found.names]


def listed(paths: Iterable[PathLike]) -> Iterator[ListedPath]:
    return chain.from_iterable(map(expanded, paths))


class Listed(Pipe):
    """The start of a chain: a list of paths."""

    def __init__(self, paths: PathLike | Iterable[PathLike]) -> None:
        self._paths = tuple(listed([paths] if isinstance(paths, str | os.PathLike) else paths))

    def __len__(self) -> int:
        return len(self._paths)

    def _count(self) -> int:
        return len(self._paths)

    def _items(self, request: Request) -> Iterator[Any]:
        for positions in request.chunks():
            if shuffling := request.shuffling:
                positions = permute(positions, len(self), hash_words(Purpose.PIPE, shuffling.seed, shuffling.epoch))
            yield from (self._paths[position] for position in positions.tolist())


class FileLister(Listed):
    """The files under each root whose names match a mask, in any letter case, and in natural order.

    A root is a folder, file, glob, brace range or URL. `non_deterministic` and `length` are torch's,
    and have no effect. The options after them are those of `open_dataset`.
    """

    def __init__(
        self,
        root: PathLike | Iterable[PathLike] = ".",
        masks: str | Sequence[str] = "",
        *,
        recursive: bool = False,
        abspath: bool = False,
        non_deterministic: bool = False,
        length: int = -1,
        split: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: Cache | None = None,
    ) -> None:
        rules = [mask.lower() or "*" for mask in ([masks] if isinstance(masks, str) else masks or [""])]

        def keep(name: str) -> bool:
            is_in_reach = recursive or posixpath.dirname(name) in ("", split)
            return is_in_reach and any(fnmatchcase(posixpath.basename(name).lower(), rule) for rule in rules)

        paths, cache = [], cache_or_default(cache)
        for item in [root] if isinstance(root, str | os.PathLike) else root:
            for text in split_locations(os.fspath(item)):
                location = parse_location(text, storage_options or {})
                found = list_shards(location, split, keep=keep)
                names = [name for name in found.names if not location.patterns or keep(posixpath.basename(name))]
                if not names:
                    raise NotFoundError(f"Nothing in {found.folder.show()} matches {masks!r}.", "Check the masks.")
                paths += [ListedPath.of(found, name, cache, absolute=abspath) for name in names]
        super().__init__(paths)


class FileOpener(Pipe):
    """(path, stream) for each path. When `load_from_tar` follows, no file is opened here."""

    def __init__(
        self, datapipe: Iterable[PathLike], mode: str = "r", encoding: str | None = None, length: int = -1
    ) -> None:
        if mode not in ("b", "t", "r", "rb", "rt"):
            raise ValueError(f"mode is 'b' for bytes or 'r' for text, not {mode!r}.")
        self.datapipe = adopt(datapipe, Listed)
        self._is_binary, self._encoding = "b" in mode, encoding

    def _items(self, request: Request) -> Iterator[Any]:
        return self.datapipe._items(request) if request.is_for_paths else super()._items(request)

    def _process(self, items: Iterable[Any]) -> Iterator[Any]:
        for path in listed(items):
            with path.file().open() as local:
                stream = open(os.dup(local.fileno()), "rb")  # noqa: SIM115 (the caller's to close)
            stream.seek(0)
            yield str(path), stream if self._is_binary else io.TextIOWrapper(stream, self._encoding)


class _Unopened(Pipe):
    """The paths of a `FileOpener`'s files, through any shuffling and sharding that follows it."""

    def __init__(self, files: Pipe) -> None:
        self.datapipe = files
        while isinstance(files, Shuffler | ShardingFilter):
            files = files.datapipe
        if not isinstance(files, FileOpener):
            raise TypeError("load_from_tar must follow FileOpener. Map or filter the paths before that.")

    def _items(self, request: Request) -> Iterator[Any]:
        return self.datapipe._items(replace(request, is_for_paths=True))


class TarMembers(Pipe):
    def __init__(self, files: Pipe, length: int) -> None:
        self.datapipe, self._length = _Unopened(files), length

    def __len__(self) -> int:
        if self._length < 0:
            raise TypeError("The members have no length unless length= is given. The samples of webdataset() do.")
        return self._length

    def _process(self, items: Iterable[Any]) -> Iterator[Any]:
        for path in listed(items):
            with path.file().open() as local:
                for name, offset, size in tar.scan(local.fileno(), path).members:
                    if offset not in tar.UNREADABLE:
                        yield f"{path}/{name}", io.BytesIO(os.pread(local.fileno(), size, offset))
