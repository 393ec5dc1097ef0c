"""Run under torchrun: `index` and then `check`, with a cache for each rank, as on nodes that share none."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

from streamdata.cli.main import main
from streamdata.shards import tar

data, folder, rank = sys.argv[1], Path(sys.argv[2]), os.environ["RANK"]
os.environ["STREAMDATA_CACHE"] = str(folder / f"cache{rank}")
multiprocessing.set_start_method("fork")
log, real_scan = folder / f"scans{rank}", tar.scan


def scan(descriptor, shown):
    with open(log, "a") as file:
        print(Path(shown).stem, file=file)
    return real_scan(descriptor, shown)


tar.scan = scan
codes = [main(["index", data, "--store", "--json"]), main(["check", data, "--json"])]
(folder / f"rank{rank}").write_text(json.dumps({"scanned": sorted(set(log.read_text().split())), "codes": codes}))
