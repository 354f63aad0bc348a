"""A stand-in for the Hub on loopback, which serves folders as repositories and records what was downloaded."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

COMMIT = "ab" * 20
TOKEN = "stand-in"


@contextmanager
def serving(root):
    """Yields the endpoint and the list of downloads. `org/NAME` is `root/NAME`, and `org/gated` is gated.

    It takes uploads too. A repository is private if it holds the file `.private`. The file `.503-NAME` makes
    NAME fail, and `.flaky` in the root makes one commit fail.
    """
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            match = re.fullmatch(
                r"/(?:(api/(?:models|datasets)/)|datasets/)?org/([^/?]+)(?:/(resolve|revision|tree)/([^/?]+))?/?([^?]*).*",
                unquote(self.path),
            )
            api, repo, verb, revision, filename = match.groups() if match else [None, "", None, None, None]
            status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
            if repo == "gated":
                status, headers = 403, {"X-Error-Code": "GatedRepo"}
            elif (root / repo / f".503-{filename}").exists():
                status, headers = 503, {}
            elif not repo or not (root / repo).is_dir():
                status, headers = 404, {"X-Error-Code": "RepoNotFound"}
            elif revision not in (None, "main", COMMIT):
                status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
            elif api and verb != "tree":
                body = json.dumps(
                    {"id": f"org/{repo}", "sha": COMMIT, "private": (root / repo / ".private").exists()}
                ).encode()
            elif api and (root / repo / filename).is_dir():
                found = (root / repo / filename).glob("**/[!.]*" if "recursive=true" in self.path.lower() else "[!.]*")
                files = [path.relative_to(root / repo) for path in found]
                entries = [
                    {
                        "type": "file" if (root / repo / x).is_file() else "directory",
                        "path": str(x),
                        "size": (root / repo / x).stat().st_size,
                        "oid": COMMIT,
                    }
                    for x in files
                ]
                body = json.dumps(entries).encode()
            elif api or not (root / repo / filename).is_file():
                status, headers = 404, headers | {"X-Error-Code": "EntryNotFound"}
            else:
                body = (root / repo / filename).read_bytes()
                headers["ETag"] = hashlib.sha256(body).hexdigest()
                if self.command == "GET":
                    downloads.append((repo, filename))
            self.reply(status, headers, body)

        def do_POST(self):
            sent = self.rfile.read(int(self.headers["Content-Length"])).decode()
            if "/paths-info/" in self.path:
                repo, asked = root / self.path.split("/")[4], parse_qs(sent)["paths"]
                entries = [
                    {
                        "type": "file" if (repo / x).is_file() else "directory",
                        "path": x,
                        "size": (repo / x).stat().st_size,
                        "oid": COMMIT,
                    }
                    for x in asked
                    if (repo / x).exists()
                ]
                return self.reply(200, {}, json.dumps(entries).encode())
            if self.path == "/api/validate-yaml":  # `ModelCard.validate` sends no token
                errors = [{"message": "license is unknown"}] if "license: made-up" in sent else []
                return self.reply(400 if errors else 200, {}, json.dumps({"errors": errors}).encode())
            if "/commit/" in self.path and (flaky := root / ".flaky").exists():
                return flaky.unlink() or self.reply(503, {}, b"{}")
            lines = [json.loads(x) for x in sent.splitlines()]
            name = lines[0]["name"] if self.path == "/api/repos/create" else [*self.path.split("/"), "", ""][4]
            url, status = f"http://{self.headers['Host']}/org/{name}", 200
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                status = 401
            elif self.path == "/api/repos/create" and (root / name).exists():
                status = 409
            elif self.path.endswith(("/create", "/settings")):
                (root / name).mkdir(exist_ok=True)
                (root / name / ".private").touch()
                if not (lines[0].get("private") or lines[0].get("visibility") == "private"):
                    (root / name / ".private").unlink()
            for line in lines if status == 200 else []:
                if line.get("key") == "file":
                    (path := root / name / line["value"]["path"]).parent.mkdir(exist_ok=True)
                    path.write_bytes(base64.b64decode(line["value"]["content"]))
                elif line.get("key") == "deletedFile":
                    (root / name / line["value"]["path"]).unlink()
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in lines[0].get("files", [])]
            body = {"url": url, "files": files, "commitUrl": f"{url}/commit/{COMMIT}", "commitOid": COMMIT}
            self.reply(status, {}, json.dumps(body).encode())

        def reply(self, status, headers, body):
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = answer
        do_PUT = do_POST

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", downloads
        server.shutdown()
