"""A Hub on the loopback interface, for the real client to talk to."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import close_session, constants
from huggingface_hub.utils import disable_progress_bars

NAME = "owner/model"


class Hub(ThreadingHTTPServer):
    """One repository. `asked` lists the requests, and `sent` the files that were downloaded."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.refs, self.asked, self.sent = {}, {}, [], []

    def push(self, folder, branch="main"):
        commit = _sha(str(len(self.commits)).encode())
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.refs |= {branch: commit, commit: commit}
        return commit


@contextlib.contextmanager
def serving(monkeypatch, cache):
    with Hub() as hub, disable_progress_bars():
        address = f"http://127.0.0.1:{hub.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            close_session()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked.append(path)
        if not (match := re.fullmatch(rf".*/{NAME}/(revision|tree|resolve)/([^/]+)/?(.*)", path)):
            return self._answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if (commit := hub.refs.get(unquote(match[2]))) is None:
            return self._answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if match[1] == "resolve":
            hub.sent += [match[3]] * (self.command == "GET")
            content = files[match[3]]
            return self._answer(200, content, {"X-Repo-Commit": commit, "ETag": _sha(content)})
        tree = [dict(type="file", path=k, size=len(v), oid=_sha(v)) for k, v in files.items()]  # noqa: C408
        info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self._answer(200, json.dumps(tree if match[1] == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def _answer(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def _sha(content):
    return hashlib.sha1(content).hexdigest()
