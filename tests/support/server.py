"""A web server on loopback that serves a folder, keeps a log, and misbehaves on request."""

import os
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

    def __init__(self, root, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.root, self.url, self.log = Path(root), f"http://127.0.0.1:{self.server_port}", []
        self.fault = lambda method, name: None  # One of FAULTS, or any status as text.
        self.latency, self.token = 0, None
        self.honours_range = self.gives_length = self.lists_folders = True
        self.refusal_headers = {}
        self.bytes_per_second = None  # For each request.
        self.connections = 0
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set(), self.shutdown(), self.server_close()

    def handle_error(self, request, client_address):
        pass  # Clients may hang up.

    def fail_at_random(self, share, seed=0):
        rng = random.Random(seed)
        self.fault = lambda method, name: rng.choice(FAULTS) if rng.random() < share else None

    def keys(self, prefix, is_deep):
        """As an object store lists the root: sorted, and a sub-folder ends with a slash."""
        found = []
        for folder, folders, files in os.walk(self.root / prefix.rpartition("/")[0]):
            within = (os.path.relpath(folder, self.root) + "/").removeprefix("./")
            found += [within + name for name in files]
            if not is_deep:
                found += [f"{within}{name}/" for name in folders]
                break
        return sorted(key for key in found if key.startswith(prefix))

    def downloads(self):
        """The bytes sent of each shard."""
        sent = Counter()
        for request in self.log:
            sent[request.name] += request.sent if ".tar" in request.name else 0
        return +sent


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def setup(self):
        super().setup()
        self.server.connections += 1

    def do_GET(self):
        name, _, query = self.path[1:].partition("?")
        self.serve(unquote(name), query)

    def do_HEAD(self):
        self.do_GET()

    def refuse(self, status):
        self.reply(b"", status=status, headers=self.server.refusal_headers)

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def etag(self, path):
        return f'"{path.stat().st_mtime_ns}"'

    def serve(self, name, query):
        server = self.server
        path = server.root / name
        time.sleep(server.latency)
        fault = server.fault(self.command, name)
        if server.token and (query != f"token={server.token}" or self.command == "HEAD"):  # Signed for GET.
            fault = "403"
        elif not (path.is_file() or (path.is_dir() and server.lists_folders)):
            fault = fault or "404"
        if fault == "reset" or (fault or "").isdigit() or (fault and not path.is_file()):
            server.log.append(Request(self.command, name, 0, 0, fault))
            return self.refuse(int(fault)) if fault.isdigit() else self.reset()
        if path.is_dir():
            links = [quote(entry.name) + "/" * entry.is_dir() for entry in path.iterdir()]
            body = "".join(f'<a href="{link}">{link}</a>' for link in ["../", *links]).encode()
            self.send_response(200), self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body))), self.end_headers()
            return self.wfile.write(body)
        return self.send_file(name, path, fault)

    def send_file(self, name, path, fault):
        server, status = self.server, path.stat()
        span = server.honours_range and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (int(span[1]), int(span[2] or status.st_size) + 1) if span else (0, status.st_size)
        if span and start >= status.st_size:
            return self.refuse(416)
        length = min(stop, status.st_size) - start
        self.send_response(206 if span else 200)
        self.send_header("ETag", self.etag(path))
        if span:
            self.send_header("Content-Range", f"bytes {start}-{start + length - 1}/{status.st_size}")
        if server.gives_length:
            self.send_header("Content-Length", str(length))
        sent = 0 if self.command == "HEAD" else length // 2 if fault else length
        server.log.append(Request(self.command, name, start, sent, fault))
        self.end_headers()
        if sent:
            self.send_body(path, start, start + sent)
        if fault:
            self.close_connection = True
        if fault == "stall":
            server.closing.wait(60)
        return None

    def send_body(self, path, start, stop):
        rate = self.server.bytes_per_second
        piece = rate // 50 if rate else stop - start
        with open(path, "rb") as file:
            for offset in range(start, stop, piece):
                self.connection.sendfile(file, offset, min(piece, stop - offset))
                if rate:
                    time.sleep(1 / 50)

    def reset(self):
        self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
