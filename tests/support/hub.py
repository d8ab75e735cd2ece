"""A stand-in for the Hugging Face hub on this machine, which the hub's real client talks to."""

import hashlib
import http.server
import json
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import constants


class Hub:
    def __init__(self, cache):
        self.cache, self.commits, self.requests = cache, {}, []
        self.main, self.is_gated = None, False

    def publish(self, folder):
        """Makes the folder's files the newest commit of every model."""
        self.main = f"{len(self.commits) + 1:040x}"
        files = filter(Path.is_file, folder.rglob("*"))
        self.commits[self.main] = {f.relative_to(folder).as_posix(): f.read_bytes() for f in files}
        return self.main

    def downloaded(self, pattern):
        return {file.name for file in self.cache.glob(f"*/snapshots/*/{pattern}")}

    def answer(self, path):
        self.requests.append(path)
        parts = unquote(path.partition("?")[0]).removeprefix("/api/models").split("/")
        kind, revision, *name = parts[3:] or ["revision", "main"]
        commit = self.main if revision == "main" else revision
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b"{}"
        files = self.commits[commit]
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "revision":
            return 200, {}, json.dumps({"id": "owner/model", "sha": commit}).encode()
        if kind == "tree":
            rows = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files
            ]
            return 200, {}, json.dumps(rows).encode()
        if self.is_gated:
            return 403, {"X-Error-Code": "GatedRepo"}, b"{}"
        if (file := "/".join(name)) not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b"{}"
        return 200, {"X-Repo-Commit": commit, "ETag": tags[file]}, files[file]


@contextmanager
def serving_hub(cache, monkeypatch):
    hub = Hub(cache)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, body = hub.answer(self.path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
