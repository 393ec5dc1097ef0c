"""Responses that have no length, so that a cut looks like their end."""

import pytest

from streamdata import DataError
from streamdata.storage.remote import RemoteFolder
from tests.support.server import Handler, Server
from tests.support.shards import write


def read(tmp_path, content, cuts, *, honours_range=True):
    """Reads a file from a server whose first responses end after as many bytes as `cuts` says."""

    class Cutting(Handler):
        def send_header(self, name, value):
            if name == "Content-Range":
                value = value.rpartition("/")[0] + "/*"
            super().send_header(name, value)

        def send_body(self, path, start, stop):
            is_probe = stop - start == 1
            if cuts and not is_probe:
                stop = start + cuts.pop(0)
            self.wfile.write(content[start:stop])

    write(tmp_path / "a.tar", content)
    with Server(tmp_path, Cutting) as server:
        server.gives_length = False
        server.honours_range = honours_range
        return b"".join(RemoteFolder(server.url, "", {}).chunks("a.tar"))


@pytest.mark.parametrize("honours_range", [True, False])
@pytest.mark.parametrize("cuts", [[0], [0, 0, 0], [100, 0], [100, 0, 0], [3000]])
def test_a_cut_body_is_asked_for_again(tmp_path, cuts, honours_range):
    content = b"x" * 1000 + bytes(3000) + b"y" * 1000
    assert read(tmp_path, content, list(cuts), honours_range=honours_range) == content


def test_a_body_that_is_always_cut_before_its_first_byte_is_an_error(tmp_path):
    with pytest.raises(DataError, match="before its first byte"):
        read(tmp_path, b"content", [0] * 100)


def test_a_file_that_is_empty_is_read(tmp_path):
    assert read(tmp_path, b"", []) == b""
