"""A stand-in for the Hub on loopback, which serves folders as repositories and records what was downloaded."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "ab" * 20


@contextmanager
def serving(root):
    """Yields the endpoint and the list of downloads. `org/NAME` is `root/NAME`, and `org/gated` is gated."""
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            match = re.fullmatch(
                r"/(api/models/)?org/([^/?]+)(?:/(resolve|revision|tree)/([^/?]+))?/?([^?]*).*", self.path
            )
            api, repo, verb, revision, filename = match.groups() if match else [None, "", None, None, None]
            status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
            if repo == "gated":
                status, headers = 403, {"X-Error-Code": "GatedRepo"}
            elif not repo or not (root / repo).is_dir():
                status, headers = 404, {"X-Error-Code": "RepoNotFound"}
            elif revision not in (None, "main", COMMIT):
                status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
            elif api and verb != "tree":
                body = json.dumps({"id": f"org/{repo}", "sha": COMMIT}).encode()
            elif api and not filename:
                body = b"[]"
            elif api or not (root / repo / filename).is_file():
                status, headers = 404, headers | {"X-Error-Code": "EntryNotFound"}
            else:
                body = (root / repo / filename).read_bytes()
                headers["ETag"] = hashlib.sha256(body).hexdigest()
                if self.command == "GET":
                    downloads.append((repo, filename))
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_GET = do_HEAD = answer

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", downloads
        server.shutdown()
