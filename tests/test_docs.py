"""Runs the snippets of each page, in order, in a folder with the data that they name."""

import json
import re
import shlex
from pathlib import Path

import pytest

from streamdata.cli.main import main
from streamdata.discovery.registry import load_registry
from tests.support.ranks import ROOT
from tests.support.shards import jpeg, write, write_shards

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = re.compile(r"^```(python|sh|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards("data/cc3m/cc3m", [60, 60]), write_shards("data/coco/coco_train", [9])
    for number in range(20):
        write(f"imagenet/train/{number % 2}/{number}.jpg", jpeg(number))
    write("coco/val2017/1.jpg", jpeg())
    captions = {"images": [{"id": 1, "file_name": "1.jpg"}], "annotations": [{"image_id": 1, "caption": "one"}]}
    write("coco/annotations/captions_val2017.json", json.dumps(captions))
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path))


@pytest.fixture
def bucket(users_folder, s3_options, monkeypatch):
    for name, option in {"ENDPOINT_URL": "endpoint_url", "ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret"}.items():
        monkeypatch.setenv(f"AWS_{name}", s3_options[option])
    s3 = pytest.importorskip("s3fs").S3FileSystem(**s3_options)
    s3.mkdir("my-bucket")
    write("data/cc3m/cc3m/sizes.json", '{"00000.tar": 60, "00001.tar": 60}')
    s3.pipe({f"my-bucket/laion/{path.name}": path.read_bytes() for path in Path("data/cc3m/cc3m").iterdir()})


@pytest.mark.filterwarnings("ignore:.*the registry expects", "ignore:.*not supported by pickle")
@pytest.mark.parametrize("page", [page for page in PAGES if RUNNABLE.search(page.read_text())], ids=lambda p: p.name)
def test_snippets_run(page, users_folder, request):
    names = {}
    for language, code in RUNNABLE.findall(page.read_text()):
        for word, package in {"open_clip": "open_clip", "DataModule": "lightning", "HfTrainer": "transformers"}.items():
            if word in code:
                pytest.importorskip(package)
        if "s3://" in code:
            request.getfixturevalue("bucket")
        if language == "python":
            exec(compile(code, page, "exec"), names)
        elif language == "yaml":
            assert load_registry(write("registry.yaml", code))
        else:
            assert [main(shlex.split(line)[1:]) for line in code.splitlines()] == [0] * code.count("\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
