"""`lorahost adapters`: a client of a running server's adapter routes."""

import os
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import httpx2

from lorahost.adapters.sources.fetch import fetch_adapter
from lorahost.errors import LorahostError

_LARGEST_UPLOAD = 2**40


class RemoteError(LorahostError):
    """The server could not be reached, or refused the call."""


class AdapterClient:
    """An HTTP client of one server's adapter routes."""

    def __init__(self, url: str, key: str | None) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._headers = {b"authorization": f"Bearer {key}".encode()} if key else {}

    def adapters(self) -> Iterator[dict[str, Any]]:
        token = "0"
        while token:
            page = self._call("GET", "/adapters", {"next_page_token": token})
            yield from page["adapters"]
            token = page.get("nextPageToken", "")

    def add(self, name: str, src: str, *, preload: bool, pin: bool) -> dict[str, Any]:
        return self._send("/adapters", {"name": name, "preload": preload, "pin": pin}, src)

    def update(self, name: str, src: str | None, *, pin: bool | None) -> dict[str, Any]:
        """Updates an adapter. With neither `src` nor `pin`, its source is read again."""
        if src is None and pin is None:
            return self._call("POST", f"{_path(name)}/update", {"src": self._call("GET", _path(name))["src"]})
        return self._send(f"{_path(name)}/update", {} if pin is None else {"pin": pin}, src)

    def rollback(self, name: str) -> dict[str, Any]:
        return self._call("POST", f"{_path(name)}/rollback")

    def remove(self, name: str) -> dict[str, Any]:
        return self._call("DELETE", _path(name))

    def _send(self, path: str, query: dict[str, Any], src: str | None) -> dict[str, Any]:
        if src and os.path.exists(src):
            with _packed(src) as archive:
                return self._call("POST", path, query, archive)
        return self._call("POST", path, query | ({"src": src} if src else {}))

    def _call(
        self, method: str, path: str, query: dict[str, Any] | None = None, body: IO[bytes] | None = None
    ) -> dict[str, Any]:
        try:
            reply = httpx2.request(
                method,
                self._url + path,
                params=query,
                content=body,
                headers=self._headers,
                timeout=httpx2.Timeout(None, connect=10),
            )
            answer: dict[str, Any] = dict(reply.json())
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, TypeError) as error:
            raise RemoteError(f"No lorahost server answered at {self._url} ({error}). Check --url.") from None
        if reply.status_code == 401:
            raise RemoteError("The server wants its admin key. Give it with --key or LORAHOST_ADMIN_KEY.")
        if reply.status_code != 200:
            raise RemoteError(str(answer.get("message") or answer))
        return answer


def _path(name: str) -> str:
    # Dots too, or a client would resolve the name `..` as part of the path.
    return "/adapters/" + quote(name, safe="").replace(".", "%2E")


@contextmanager
def _packed(src: str) -> Iterator[IO[bytes]]:
    """A tar archive of the adapter's own files, without optimiser states or other checkpoints."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as archive:
        folder = fetch_adapter(src, Path(scratch), max_size=_LARGEST_UPLOAD)
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for file in sorted(folder.iterdir()):
                tar.add(file, file.name)
        archive.seek(0)
        yield archive
