"""As much of S3, Google Cloud Storage and the Hugging Face hub as their clients need, over `Server`.

Each serves the server's root. A request to an API is logged, and given to `fault`, as the method "API".
"""

import hashlib
import json
import re
import time
from bisect import bisect_right
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape

from tests.support.server import Handler, Request


class StoreHandler(Handler):
    page_size = 1000

    def do_GET(self):
        path, _, query = self.path[1:].partition("?")
        self.route(unquote(path), dict(parse_qsl(query)))

    def is_refused(self, name):
        time.sleep(self.server.latency)
        fault = self.server.fault("API", name)
        self.server.log.append(Request("API", name, 0, 0, fault))
        if fault and fault.isdigit():
            self.refuse(int(fault))
        elif fault:
            self.reset()
        return bool(fault)

    def size(self, key):
        return (self.server.root / key).stat().st_size

    def reply_json(self, document):
        self.reply(json.dumps(document).encode(), headers={"Content-Type": "application/json"})


class S3(StoreHandler):
    """Any bucket."""

    def route(self, path, query):
        if "list-type" not in query:
            return self.serve(path.partition("/")[2], "")
        prefix = query.get("prefix", "")
        if self.is_refused(prefix):
            return None
        keys = self.server.keys(prefix, is_deep=not query.get("delimiter"))
        keys = keys[bisect_right(keys, query.get("continuation-token", "")) :]
        page = keys[: self.page_size]
        parts = [f"<IsTruncated>{str(page != keys).lower()}</IsTruncated>"]
        if page != keys:
            parts.append(f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>")
        for key in page:
            if key.endswith("/"):
                parts.append(f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>")
            else:
                etag = self.etag(self.server.root / key)
                facts = f"<Key>{escape(key)}</Key><Size>{self.size(key)}</Size><ETag>{etag}</ETag>"
                parts.append(f"<Contents>{facts}</Contents>")
        return self.reply(f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode())

    @staticmethod
    def options(server):
        return {"endpoint_url": server.url, "key": "dummy-key", "secret": "dummy-secret"}


class Gcs(StoreHandler):
    """Any bucket."""

    def route(self, path, query):
        is_download, key = re.fullmatch(r"(download/)?storage/v1/b/[^/]+/o/?(.*)", path).groups()
        if is_download:
            return self.serve(key, "")
        prefix = query.get("prefix", "")
        if self.is_refused(key or prefix):
            return None
        if key:
            return self.reply_json(self.describe(key)) if (self.server.root / key).is_file() else self.refuse(404)
        keys = self.server.keys(prefix, is_deep=not query.get("delimiter"))
        items = [self.describe(key) for key in keys if not key.endswith("/")]
        prefixes = [key for key in keys if key.endswith("/")]
        return self.reply_json({"kind": "storage#objects", "items": items, "prefixes": prefixes})

    def describe(self, key):
        return {"name": key, "size": str(self.size(key)), "etag": self.etag(self.server.root / key)}

    @staticmethod
    def options(server):
        return {"endpoint_url": server.url, "token": "anon", "project": "dummy"}


class Hub(StoreHandler):
    """The dataset me/set, with every file in large file storage."""

    def route(self, path, query):
        if path.startswith("store/"):
            return self.serve(path.removeprefix("store/"), "")
        if self.headers.get("Authorization") != "Bearer dummy-token":
            return self.refuse(401)
        if path.startswith("datasets/me/set/resolve/main/"):
            key = path.removeprefix("datasets/me/set/resolve/main/")
            if not (self.server.root / key).is_file():
                return self.refuse(404)
            headers = {"Location": f"/store/{quote(key)}", "X-Linked-Etag": f'"{self.sha256(key)}"'}
            return self.reply(b"", status=302, headers=headers)
        if self.is_refused(path):
            return None
        if "/tree/main" not in path:
            return self.reply_json({"id": "me/set"})
        folder = path.partition("/tree/main")[2].strip("/")
        keys = self.server.keys(f"{folder}/".lstrip("/"), is_deep=False)
        for key in keys:
            if key.endswith("/") and query.get("recursive", "").lower() == "true":
                keys += self.server.keys(key, is_deep=False)
        return self.reply_json([self.describe(key) for key in keys])

    def describe(self, key):
        if key.endswith("/"):
            return {"type": "directory", "path": key.rstrip("/"), "oid": "0" * 40}
        large_file = {"oid": self.sha256(key), "size": self.size(key), "pointerSize": 130}
        return {"type": "file", "path": key, "oid": "1" * 40, "size": self.size(key), "lfs": large_file}

    def sha256(self, key):
        return hashlib.sha256((self.server.root / key).read_bytes()).hexdigest()

    @staticmethod
    def options(server):
        return {"endpoint": server.url, "token": "dummy-token"}
