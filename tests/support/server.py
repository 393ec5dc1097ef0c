"""A web server on loopback that serves a folder, keeps a log, and misbehaves on request."""

import random
import re
import socket
import struct
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

FAULTS = ("429", "500", "503", "reset", "short", "stall")


class Request(NamedTuple):
    method: str
    name: str
    start: int
    sent: int
    fault: str | None


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.url, self.log = Path(root), f"http://127.0.0.1:{self.server_port}", []
        self.fault = lambda method, name: None  # One of FAULTS, or any status as text.
        self.latency, self.token = 0, None
        self.honours_range = self.gives_length = self.lists_folders = True
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set(), self.shutdown(), self.server_close()

    def handle_error(self, request, client_address):
        pass  # Clients may hang up.

    def fail_at_random(self, share):
        rng = random.Random(0)
        self.fault = lambda method, name: rng.choice(FAULTS) if rng.random() < share else None

    def downloads(self):
        """The bytes sent of each shard."""
        sent = Counter()
        for request in self.log:
            sent[request.name] += request.sent if ".tar" in request.name else 0
        return +sent


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, (name, _, query) = self.server, self.path[1:].partition("?")
        path = server.root / (name := unquote(name))
        time.sleep(server.latency)
        fault = server.fault(self.command, name)
        if server.token and (query != f"token={server.token}" or self.command == "HEAD"):  # Signed for GET.
            fault = "403"
        elif not (path.is_file() or (path.is_dir() and server.lists_folders)):
            fault = fault or "404"
        if fault == "reset" or (fault or "").isdigit() or (fault and not path.is_file()):
            server.log.append(Request(self.command, name, 0, 0, fault))
            return self.send_error(int(fault)) if fault.isdigit() else self.reset()
        if path.is_dir():
            links = [quote(entry.name) + "/" * entry.is_dir() for entry in path.iterdir()]
            body = "".join(f'<a href="{link}">{link}</a>' for link in ["../", *links]).encode()
            self.send_response(200), self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body))), self.end_headers()
            return self.wfile.write(body)
        return self.send_file(name, path, fault)

    do_HEAD = do_GET

    def send_file(self, name, path, fault):
        server, status = self.server, path.stat()
        span = server.honours_range and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (int(span[1]), int(span[2] or status.st_size) + 1) if span else (0, status.st_size)
        if span and start >= status.st_size:
            return self.send_error(416)
        length = min(stop, status.st_size) - start
        self.send_response(206 if span else 200)
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        if span:
            self.send_header("Content-Range", f"bytes {start}-{start + length - 1}/{status.st_size}")
        if server.gives_length:
            self.send_header("Content-Length", str(length))
        sent = 0 if self.command == "HEAD" else length // 2 if fault else length
        server.log.append(Request(self.command, name, start, sent, fault))
        self.end_headers()
        if sent:
            with open(path, "rb") as file:
                self.connection.sendfile(file, start, sent)
        if fault == "stall":
            server.closing.wait(60)
        return None

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
