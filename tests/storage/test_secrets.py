import logging
import traceback
import warnings
from pathlib import Path

import pytest

from streamdata import Cache, DataError, DataWarning, open_dataset, write_ffcv_dataset
from streamdata.cli.main import main
from streamdata.errors import add_note, warn
from streamdata.redaction import redact
from tests.support.server import Handler, Server

SECRETS = ["me:hunter2@{}", "me:hun@ter2@{}", "me:hun/ter2@{}", "me:hun ter2@{}", "me:hun?ter2@{}", "{}?sig=hun/ter2"]


def secret_urls(server, name):
    address = f"{server.url.removeprefix('http://')}/{name}"
    return ["http://" + form.format(address) for form in SECRETS]


def assert_clean(*shown):
    assert "hun" not in repr(shown).replace("chunk", "")
    assert "ter2" not in repr(shown)


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("at ftp://me:pw@host/a.tar and az://c/b.tar?sig=1&x=2 failed", "at ftp://host/a.tar and az://c/b.tar failed"),
        ("'https://me@x.org:p@s/s w@a.org/b@2x.tar?s=1'.", "'https://a.org/b@2x.tar'."),
        ("https://me:pw@store/b@2x.tar", "https://store/b@2x.tar"),
        ("/home/https:/token@a.org/b.tar?token: gone", "/home/https:/a.org/b.tar: gone"),
        ("HTTPS://a.org/my data/b.tar?sig=1 is cut off", "HTTPS://a.org/my data/b.tar is cut off"),
        ("zip://*.tar::sftp://me:pw@[::1]:22/a.zip", "zip://*.tar::sftp://[::1]:22/a.zip"),
        ("no me:pw@a.org/data?sig=1 here", "no a.org/data here"),
        ("s3://b/0?.tar?versionId=1", "s3://b/0?.tar"),
    ],
)
def test_a_url_loses_its_secrets_and_keeps_what_names_the_object(text, cleaned):
    assert redact(text) == cleaned


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/me/set@v1/a?.tar",
        "http://a.org:8080/set@v1.0/00?.tar",
        "abfs://container@account.net/a.tar",
        "http://a.org/0.tar has the caption 'what?a=b', by me@a.org",
        "data/a?b=c/0.tar",
    ],
)
def test_text_without_a_secret_is_untouched(text):
    assert redact(text) == text


def test_causes_notes_warnings_and_log_lines_are_cleaned(caplog):
    url = "https://me:hunter2@a.org/b.tar?sig=hunter2"
    with pytest.raises(DataError) as raised:
        try:
            open(Path(url)).close()
        except OSError as cause:
            raise DataError(url, url, command_remedy=url) from cause
    error = raised.value
    add_note(error, url)
    with pytest.warns(DataWarning) as warned:
        warn(url)
    logging.getLogger("streamdata").warning("Trying %s", url)
    assert caplog.messages == ["Trying https://a.org/b.tar"]
    assert_clean(error, vars(error), traceback.format_exception(error), warned[0].message)


CALLS = {
    "source": lambda url, data: open_dataset(url),
    "root": lambda url, data: open_dataset("cc3m", root=url),
    "registry": lambda url, data: open_dataset("cc3m", registry=url),
    "skip_shards": lambda url, data: open_dataset("www/data", skip_shards=[url, "/elsewhere/0.tar"]),
    "join": lambda url, data: data.join(url, on="stem"),
    "keys": lambda url, data: data.select_keys(url, column="stem"),
    "save": lambda url, data: data.save(url),
    "cache": lambda url, data: Cache(url),
    "cache as text": lambda url, data: open_dataset(url, cache=url),
    "export from": lambda url, data: write_ffcv_dataset(remote=url, write_path="out.ffcv"),
    "export as dataset": lambda url, data: write_ffcv_dataset(url),
    "export to": lambda url, data: write_ffcv_dataset(data, write_path=url),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("wrap", [str, Path])
def test_no_argument_shows_its_secret(server, folder, call, wrap, caplog, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG)
    data = open_dataset(folder)
    server.fault = lambda *_: "403"
    for url in secret_urls(server, "gone.tar"):
        with warnings.catch_warnings(record=True) as warned, pytest.raises(Exception) as raised:
            warnings.simplefilter("always")
            CALLS[call](wrap(url), data)
        error = raised.value
        assert isinstance(error, DataError | ValueError | TypeError | OSError)
        assert_clean(error, traceback.format_exception(error), [one.message for one in warned], caplog.text)


@pytest.mark.filterwarnings("always::streamdata.errors.DataWarning")
@pytest.mark.parametrize(
    "command",
    [
        *(f"{name} URL" for name in ("info", "check", "index", "preview", "bench")),
        *("URL", "info DATA --workers URL", "check DATA --workers URL", "list --root URL", "list --registry URL"),
        *("list --json --root URL", "check URL --json", "info cc3m --root URL", "index DATA --output URL"),
        *("preview DATA -o URL", "subset DATA -o URL", "subset DATA -o a.subset --keys URL"),
        *("subset DATA -o a.subset --keys URL --column stem", "subset DATA -o a.subset --join URL --on stem"),
        *("pack URL out", "pack DATA URL", "export-ffcv URL out.ffcv", "export-ffcv DATA URL"),
    ],
)
def test_no_command_shows_a_secret(server, folder, command, capsys, caplog, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG)
    for url in secret_urls(server, "gone.tar"):
        try:
            main([{"URL": url, "DATA": str(folder)}.get(word, word) for word in command.split()])
        except SystemExit as stop:
            assert stop.code == 2
        out, err = capsys.readouterr()
        assert out or err
        assert_clean(out, err, caplog.text)


def test_urllib3s_warning_of_a_broken_header_shows_no_signature(folder, caplog):
    class BrokenHeader(Handler):
        def end_headers(self):
            self._headers_buffer.append(b"no colon\r\n")
            super().end_headers()

    with Server(folder.parent, BrokenHeader) as server:
        open_dataset(f"{server.url}/data/00000.tar?sig=hunter2")
    assert "Failed to parse headers" in caplog.text
    assert_clean(caplog.text)
