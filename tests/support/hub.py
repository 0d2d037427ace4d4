"""A model hub on this machine, which can be told to misbehave."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.downloads = []  # (file name, first byte)
        self.sent_bytes = 0  # of files
        self.tokens = []
        self.refusal = None  # (status, headers)
        self.passing_refusals = []  # each of (words in the path, status, headers) answers one request
        self.answers = {}  # the body to send, by words in the path; None never answers
        self.refused_token = None
        self.page_size = 1000
        self.drop_after_bytes = None
        self.stall_after_bytes = None
        self.ignores_range = False
        self.corrupts = False
        self.released = threading.Event()

    def publish(self, repository, folder, subfolder=""):
        files = self.repositories.setdefault(repository, {})
        found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        files |= {f"{subfolder}/{name}".lstrip("/"): path.read_bytes() for name, path in found.items()}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # clients hang up on purpose


def _listing(path, data):
    entry = {"type": "file", "path": path, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    if len(data) > 100_000:
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.tokens.append(self.headers.get("Authorization"))
        if hub.refusal:
            return self._send(hub.refusal[0], b"<html>No</html>", hub.refusal[1])
        if hub.passing_refusals and hub.passing_refusals[0][0] in self.path:
            _, status, headers = hub.passing_refusals.pop(0)
            return self._send(status, b"", headers)
        if hub.tokens[-1] == f"Bearer {hub.refused_token}":
            return self._send(401, b"{}", {"X-Error-Message": "Invalid credentials in Authorization header"})
        for words, body in hub.answers.items():
            if words in self.path:
                return hub.released.wait(60) if body is None else self._send(200, body)
        if urlsplit(self.path).path == "/api/models":
            return self._search({key: value for key, (value,) in parse_qs(urlsplit(self.path).query).items()})
        match = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(.*)", unquote(urlsplit(self.path).path))
        files = hub.repositories.get(match[2])
        if files is None:
            return self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if not match[1]:
            name = match[3].split("/", 3)[3]
            return self._send_file(name, files[name])
        if match[3].startswith("/tree/"):
            start = int(self.path.partition("cursor=")[2] or 0)
            end = start + hub.page_size
            page = [_listing(*item) for item in list(files.items())[start:end]]
            link = {"Link": f'<{hub.url}{urlsplit(self.path).path}?cursor={end}>; rel="next"'}
            return self._send(200, json.dumps(page).encode(), link if end < len(files) else {})
        return self._send(200, json.dumps({"id": match[2], "sha": COMMIT}).encode())

    def _search(self, query):
        """The hub matches words within a repository's id, and tags those that hold such a file with "gguf"."""
        found = [
            {"id": name, "downloads": len(files), "private": False}
            for name, files in self.server.repositories.items()
            if all(word in name.lower() for word in query["search"].lower().split())
            and (query.get("filter") != "gguf" or any(file.endswith(".gguf") for file in files))
        ]
        found.sort(key=lambda each: -each[query["sort"]])
        self._send(200, json.dumps(found[: int(query["limit"])]).encode())

    def _send_file(self, name, data):
        hub = self.server
        first, _, last = ("0" if hub.ignores_range else self.headers.get("Range", "0")).partition("-")
        start, end = int(first.removeprefix("bytes=")), int(last) + 1 if last else None
        hub.downloads.append((name, start))
        if hub.corrupts and len(data) > 100_000:
            data = data[:-1] + bytes([data[-1] ^ 1])
        body, limit = data[start:end], hub.drop_after_bytes or hub.stall_after_bytes
        hub.sent_bytes += len(body)
        self._send(206 if start or end else 200, body[:limit], length=len(body))
        if hub.stall_after_bytes and len(body) > limit:
            hub.released.wait(60)

    def _send(self, status, body, headers=None, length=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body) if length is None else length, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
