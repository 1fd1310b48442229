"""A small server on loopback that answers as the Hugging Face Hub does."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

LISTING = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?")
FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.gated, self.sizes = {}, set(), {}
        self.downloads, self.requests, self.authorizations = [], [], set()
        self.status = None  # if set, the answer to every request
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repository, files, revision="main"):
        """Adds a commit and returns its hash. A file is bytes, or else a value to be stored as JSON."""
        files = {k: v if isinstance(v, bytes) else json.dumps(v).encode() for k, v in files.items()}
        digests = [(name, hashlib.sha1(data).digest()) for name, data in files.items()]
        commit = hashlib.sha1(repr(digests).encode()).hexdigest()
        self.repositories.setdefault(repository, {}).update(
            dict.fromkeys((commit, revision), (commit, files))
        )
        return commit

    def stop(self):
        self.answering.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignores clients that have given up."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        hub.authorizations.add(self.headers.get("Authorization"))
        hub.answering.wait()
        match = LISTING.fullmatch(path) or FILE.fullmatch(path)
        if hub.status or not match:
            return self.answer(hub.status or 404)
        repository, revision, *name = (unquote(part or "main") for part in match.groups())
        if repository not in hub.repositories:
            return self.answer(401, Error_Code="RepoNotFound")
        if revision not in hub.repositories[repository]:
            return self.answer(404, Error_Code="RevisionNotFound")
        commit, files = hub.repositories[repository][revision]
        if not name:
            siblings = [{"rfilename": k, "size": hub.sizes.get(k, len(v))} for k, v in files.items()]
            return self.answer(
                200, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode()
            )
        if repository in hub.gated:
            return self.answer(401, Error_Code="GatedRepo")
        if name[0] not in files:
            return self.answer(404, Error_Code="EntryNotFound", Repo_Commit=commit)
        if self.command == "GET":
            hub.downloads += name
        return self.answer(200, files[name[0]], Repo_Commit=commit)

    do_HEAD = do_GET

    def answer(self, status, body=b"", **extras):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        for name, value in extras.items():
            self.send_header(f"X-{name.replace('_', '-')}", value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
