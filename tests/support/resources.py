"""Watching threads, processes and descriptors."""

import threading
import time

import psutil


def in_use():
    process = psutil.Process()
    children = [child.pid for child in process.children() if "resource_tracker" not in " ".join(child.cmdline())]
    return {"threads": set(threading.enumerate()), "processes": children, "descriptors": process.num_fds()}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
