"""What a pass must not leave behind."""

import threading

import psutil


def in_use():
    process = psutil.Process()
    children = [child.pid for child in process.children() if "resource_tracker" not in " ".join(child.cmdline())]
    return {"threads": set(threading.enumerate()), "processes": children, "descriptors": process.num_fds()}
