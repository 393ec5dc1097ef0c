"""A loopback server in a process of its own, so that its CPU time and memory are not the loader's."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from tests.support.server import Handler, Server
from tests.support.stores import S3


class Usage(NamedTuple):
    """Since it was last asked for."""

    cpu_seconds: float
    requests: int  # Not counting the pages of listings.
    pages: int
    shard_bytes: int


class Remote:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.url: str = connection.recv()

    def usage(self) -> Usage:
        self._connection.send("usage")
        return self._connection.recv()


@contextmanager
def serving(root: Path, *, latency: float, as_s3: bool = False) -> Iterator[Remote]:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, root, latency, as_s3), daemon=True)
    process.start()
    try:
        yield Remote(ours)
    finally:
        process.kill()
        process.join()


def _serve(connection: Connection, root: Path, latency: float, as_s3: bool) -> None:
    with Server(root, S3 if as_s3 else Handler) as server:
        server.latency = latency
        server.keys = cache(server.keys)
        connection.send(server.url)
        while True:
            began = time.process_time()
            server.log.clear()
            connection.recv()
            pages = sum(request.method == "API" for request in server.log)
            seconds = time.process_time() - began
            connection.send(Usage(seconds, len(server.log) - pages, pages, server.downloads().total()))
