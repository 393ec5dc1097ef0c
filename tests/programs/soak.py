"""Runs real ranks against a faulty store, kills ranks and workers at random, and resumes on other world sizes.

Every global batch that any life of the job delivers must be that of an undisturbed run on local files,
pixels included, and no step may be missing.

    python -m tests.programs.soak --seed 1 --kills 30
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
import zlib
from itertools import islice
from pathlib import Path

import psutil
import torch.distributed as dist

from streamdata import Cache, Loader, Order, mix, open_dataset
from tests.support.ranks import AUGMENT, torchrun
from tests.support.resources import wait_until
from tests.support.server import Server
from tests.support.shards import write, write_shards

GLOBAL_BATCH = 12
SHARDS, SHARD_SAMPLES = 40, 8
STEPS_FOR_EACH_LIFE = 14  # An epoch has 29.
STEPS_BETWEEN_CHECKPOINTS = 3


def loader_of(source, folder, world_size, **options):
    """A mix of the source and local shards, with bad samples, on worker processes."""
    data = mix([open_dataset(source, **options), open_dataset(folder / "local")], repeats=[1, 2])
    return Loader(
        data,
        GLOBAL_BATCH // world_size,
        fields=("label", "image", "text"),
        image_transform=AUGMENT,
        text_transform=str.upper,
        shuffle=Order("quasi_random", lanes=4, window=SHARD_SAMPLES),
        num_workers=1,
    )


def describe(batch):
    return [[int(label), zlib.crc32(image.numpy().tobytes()), text] for label, image, text in zip(*batch)]


def kill(victim):
    workers = multiprocessing.active_children()
    os.kill(workers[0].pid if victim == "worker" and workers else os.getpid(), signal.SIGKILL)


def run_rank(plan):
    """One rank of one life of the job."""
    folder = Path(plan["folder"])
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    cache = Cache(folder / f"node{rank // 2}", limit=32 * (folder / "www/00000.tar").stat().st_size)
    loader = loader_of(plan["url"], folder, world_size, cache=cache)
    first_step = 0
    if (folder / "checkpoint").exists():
        first_step, state = json.loads((folder / "checkpoint").read_text())
        loader.load_state_dict(state)
    loader.verify_ranks()

    for step, batch in zip(range(first_step, plan["steps"]), loader.stream()):
        if step == first_step:
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            write(folder / f"pids/{os.getpid()}", json.dumps([process.pid for process in processes]))
        parts = [None] * world_size
        dist.all_gather_object(parts, describe(batch))
        if rank == 0:
            with open(folder / "delivered", "a") as log:
                print(json.dumps([step, [sample for part in parts for sample in part]]), file=log)
            if step % STEPS_BETWEEN_CHECKPOINTS == 0:
                write(folder / "next", json.dumps([step + 1, loader.state_dict()])).replace(folder / "checkpoint")
        if step == first_step + plan["kill_after"] and rank == plan["killed_rank"]:
            threading.Timer(plan["delay"], kill, [plan["victim"]]).start()
        time.sleep(0.01)  # The training step.
    dist.destroy_process_group()


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def soak(folder, seed, kills, world_sizes=(1, 2, 3, 4)):
    rng = random.Random(seed)
    write_shards(folder / "www", [SHARD_SAMPLES] * SHARDS, bad={17, 101})
    write(folder / "www/sizes.json", json.dumps({f"{number:05d}.tar": SHARD_SAMPLES for number in range(SHARDS)}))
    write_shards(folder / "local", [7, 7], first=1000)
    steps = 2 * STEPS_FOR_EACH_LIFE * (kills + 1)
    with loader_of(folder / "www", folder, 1) as undisturbed:
        expected = [describe(batch) for batch in islice(undisturbed.stream(), steps)]

    world_size = None
    with Server(folder / "www") as server:
        server.fail_at_random(0.15, seed)
        for life in range(kills + 1):
            is_last = life == kills
            world_size = rng.choice([size for size in world_sizes if size != world_size])
            plan = {
                "folder": str(folder),
                "url": f"{server.url}/{{00000..{SHARDS - 1:05d}}}.tar",
                "steps": steps,
                "kill_after": steps if is_last else rng.randrange(STEPS_FOR_EACH_LIFE),
                "killed_rank": rng.randrange(world_size),
                "victim": ("rank", "worker")[life % 2],
                "delay": rng.uniform(0, 0.03),
            }
            result = torchrun(world_size, "-m", "tests.programs.soak", "--plan", json.dumps(plan), check=is_last)
            assert is_last or "SIGKILL" in result.stderr, result.stderr
            pids = [pid for path in (folder / "pids").iterdir() for pid in json.loads(path.read_text())]
            wait_until(lambda pids=pids: all(map(has_ended, pids)))
            for path in (folder / "pids").iterdir():
                path.unlink()
        faults = sum(request.fault not in (None, "404") for request in server.log)

    delivered = [json.loads(line) for line in (folder / "delivered").read_text().splitlines()]
    assert {step for step, _ in delivered} == set(range(steps))
    for step, samples in delivered:
        assert samples == expected[step], f"step {step} differs"
    assert faults
    return f"{steps:,} steps were those of an undisturbed run, through {kills} kills and {faults} faults of the store."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--plan", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.plan:
        return run_rank(args.plan)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"STREAMDATA_CACHE": f"{scratch}/cache", "STREAMDATA_TIMEOUT": "1"}
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        return print(soak(Path(scratch), args.seed, args.kills))


if __name__ == "__main__":
    main()
