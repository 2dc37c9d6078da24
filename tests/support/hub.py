"""A model hub with one repository, on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

NAME, COMMIT = "tests/model", "0" * 40


@contextlib.contextmanager
def serving(folder, cache):
    """Yields the repository's name, and the variables that lead a new process to it."""
    files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = unquote(urlparse(self.path).path)
            if "/tree/" in path:
                tree = [dict(type="file", path=n, size=len(b), oid=n) for n, b in files.items()]
                body = json.dumps(tree).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps(dict(id=NAME, sha=COMMIT, siblings=siblings)).encode()
            else:
                body = files.get(path.split("/", 5)[-1])
            headers = {}
            if body is None:
                self.send_response(404)
                headers["X-Error-Code"] = "EntryNotFound"
                body = b""
            else:
                self.send_response(200)
            headers["X-Repo-Commit"] = COMMIT
            headers["ETag"] = hashlib.sha1(body).hexdigest()
            headers["Content-Length"] = len(body)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield NAME, {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache), "NO_PROXY": "127.0.0.1"}
        server.shutdown()
