"""A hub, and an S3 that fails on demand. Both are real HTTP servers on loopback."""

import hashlib
import json
import os
import ssl
import threading
from contextlib import closing, nullcontext, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import trustme


class _Listening:
    tls = None
    # Makes the context in which the socket is opened, such as another network namespace.
    place = nullcontext

    def __enter__(self):
        owner = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def answer(self):
                with suppress(ConnectionError):
                    owner.answer(self)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

            def log_message(self, *_):
                pass

        with self.place():
            self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket.listen(128)
        self._server.handle_error = lambda *_: None
        if self.tls:
            self._server.socket = self.tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self.closed = threading.Event()
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()


def _send(request, status, body, headers=(), *, cut=None):
    request.send_response_only(status)
    for name, value in ({"content-length": str(len(body))} | dict(headers)).items():
        request.send_header(name, value)
    request.end_headers()
    if request.command != "HEAD":
        request.wfile.write(body[:cut])


class Site(_Listening):
    """A web site. A page is its bytes, the path that it has moved to, or None if it never answers."""

    def __init__(self, pages):
        self.pages, self.calls = pages, []

    @property
    def host(self):
        return self.url.partition("//")[2]

    def answer(self, request):
        self.calls.append(request.path)
        page = self.pages.get(request.path, b"")
        if page is None:
            self.closed.wait()
        elif isinstance(page, str):
            _send(request, 302, b"", {"location": page})
        else:
            _send(request, 200 if page else 404, page)


class Hub(_Listening):
    """`repositories` maps ids to folders. All are private: they need the token."""

    TOKEN = "hf_only_for_tests"
    _COMMIT = "c0ffee" + "0" * 34

    def __init__(self, repositories):
        self._repositories = repositories
        # The headers of a 429 for each of the next requests.
        self.rate_limits = []
        # Some mirrors list no sizes, and list files that they do not hold.
        self.lists_sizes, self.withheld = True, set()

    def variables(self, cache):
        return {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache), "HF_HUB_DISABLE_XET": "1"}

    def answer(self, request):
        path = urlsplit(request.path).path
        owner, name, *rest = [*path.removeprefix("/api/models").strip("/").split("/"), ""]
        folder = self._repositories.get(f"{owner}/{name}")
        if self.rate_limits:
            _send(request, 429, b"{}", self.rate_limits.pop(0))
        elif not folder or request.headers["authorization"] != f"Bearer {self.TOKEN}":
            _send(request, 404, b"{}", {"x-error-code": "RepoNotFound"})
        elif path.startswith("/api/"):
            files = [
                {"rfilename": file.name} | ({"size": file.stat().st_size} if self.lists_sizes else {})
                for file in folder.iterdir()
            ]
            _send(
                request,
                200,
                json.dumps({"id": f"{owner}/{name}", "sha": self._COMMIT, "siblings": files}).encode(),
            )
        elif rest[2] in self.withheld:
            _send(request, 404, b"{}", {"x-error-code": "EntryNotFound"})
        else:
            content = (folder / rest[2]).read_bytes()
            _send(
                request,
                200,
                content,
                {"x-repo-commit": self._COMMIT, "etag": hashlib.sha1(content).hexdigest()},
            )


class FaultyS3(_Listening):
    """Stands before another S3. `fault(method, path)` returns None to pass a request on, or what to do:

    (status, code[, message]) answers with that error. "reset" and "stall" send half, then close or wait.
    "lose" passes the request on and closes without a reply. "garble" sends half, then bytes that are not TLS.

    With a `certificate_folder` it speaks TLS, under an authority whose certificate it writes there.
    """

    def __init__(self, upstream=None, certificate_folder=None):
        self._upstream = urlsplit(upstream or os.environ["AWS_ENDPOINT_URL"]).netloc
        self.fault = lambda method, path: None
        self.inspect = lambda request, body: None
        self.seen, self._trust = [], {}
        # The path and the size of each body that was passed on.
        self.sent = []
        if certificate_folder:
            authority, self.tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("127.0.0.1").configure_cert(self.tls)
            self._trust = {"AWS_CA_BUNDLE": str(certificate_folder / "authority.pem")}
            authority.cert_pem.write_to_path(self._trust["AWS_CA_BUNDLE"])

    @property
    def variables(self):
        return {"AWS_ENDPOINT_URL": self.url} | self._trust

    def once_each(self, fault, part):
        """For the first GET of each path that contains `part`. Returns the paths that it has struck."""
        struck = set()

        def first_time(method, path):
            if method == "GET" and part in path and path not in struck:
                struck.add(path)
                return fault
            return None

        self.fault = first_time
        return struck

    def answer(self, request):
        body = request.rfile.read(int(request.headers["content-length"] or 0))
        self.seen.append((request.command, request.path))
        self.inspect(request, body)
        fault = self.fault(request.command, request.path)
        if isinstance(fault, tuple):
            status, code, *message = fault
            error = f"<Error><Code>{code}</Code><Message>{''.join(message)}</Message></Error>"
            _send(request, status, error.encode())
            return
        headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
        with closing(HTTPConnection(self._upstream)) as upstream:
            upstream.request(request.command, request.path, body, headers)
            reply = upstream.getresponse()
            content = reply.read()
        kept = {name.lower(): value for name, value in reply.getheaders()}
        kept = {
            name: value for name, value in kept.items() if name not in ("connection", "transfer-encoding")
        }
        self.sent.append((request.path, len(content)))
        request.close_connection = fault is not None
        if fault != "lose":
            _send(request, reply.status, content, kept, cut=len(content) // 2 if fault else None)
        if fault == "garble":
            os.write(request.connection.fileno(), b"not a TLS record")
        if fault == "stall":
            self.closed.wait(120)
