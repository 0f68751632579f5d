"""Ranges of S3 objects, read from a socket straight into their destination.

boto3 spends 2 ms on a request and copies each byte of its reply, which is too slow for weights. So once it
has read from a bucket, further requests go from here, to the same address and with the same kind of
signature. Nothing here explains a failure or retries: what does not succeed at once is left to boto3.
"""

import os
import re
import socket
import ssl
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from http.client import HTTPException, HTTPMessage, parse_headers
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, urlsplit

import boto3
import botocore.session
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSPreparedRequest, AWSRequest
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies
from urllib3.util import wait_for_read

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# Directory buckets and multi-region access points sign in other ways.
_PLAIN_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=.+/\d{8}/(?P<region>[^/]+)/s3/aws4_request,")
_LONGEST_STATUS_LINE = 1024


class Limits(NamedTuple):
    """Timeouts in seconds, and how many idle connections are kept for one host."""

    connect_timeout: float
    read_timeout: float
    connections: int


class RangeReply(NamedTuple):
    """An answer whose body is still to be read."""

    version: str
    size: int
    # Waits for some bytes, and returns how many it put at the start of the target. 0 if the body is cut off.
    read_some: Callable[[memoryview], int]
    # Is told whether all of the body was read.
    close: Callable[[bool], None]


class _Connection:
    """One HTTP/1.1 connection."""

    def __init__(self, link: socket.socket) -> None:
        self.socket, self.replies = link, link.makefile("rb")

    def ask(self, request: str) -> HTTPMessage | None:
        """The reply's headers, if its body is a range of a known length."""
        self.socket.sendall(request.encode())
        if not self.replies.readline(_LONGEST_STATUS_LINE).startswith(b"HTTP/1.1 206"):
            return None
        headers = parse_headers(self.replies)
        is_plain = headers.get("Content-Length", "").isdecimal() and "Transfer-Encoding" not in headers
        return headers if is_plain and "ETag" in headers else None

    def close(self) -> None:
        self.replies.close()
        self.socket.close()


class _Route(NamedTuple):
    """How boto3 reached a bucket. A quoted key completes the `url`."""

    url: str
    region: str
    user_agent: str


class DirectReader:
    """Reads ranges from the buckets that one boto3 client has reached, with that client's credentials."""

    def __init__(self, session: boto3.Session, client: "S3Client", limits: Limits) -> None:
        self._session, self._limits = session, limits
        # By scheme. What must pass through a proxy is left to boto3.
        self._proxies = get_environ_proxies(client.meta.endpoint_url)
        self._routes: dict[str, _Route] = {}
        self._idle: dict[str, deque[_Connection]] = {}
        self._thread = threading.local()
        client.meta.events.register("before-send.s3.GetObject", self._note_request)

    def learn(self, bucket: str, key: str) -> None:
        """Call it when boto3 has just read that key in this thread, and so has followed any redirect."""
        request: AWSPreparedRequest = self._thread.request
        signature = _PLAIN_SIGNATURE.match(_text(request.headers.get("Authorization", "")))
        url = request.url.removesuffix(quote(key))
        if signature and url != request.url and urlsplit(url).scheme not in self._proxies:
            self._routes[bucket] = _Route(url, signature["region"], _text(request.headers["User-Agent"]))

    def get(self, bucket: str, key: str, wanted: str, version: str | None) -> RangeReply | None:
        """`wanted` is a Range header. None if boto3 must be asked, as it then is until it succeeds again."""
        route = self._routes.get(bucket)
        # Only once boto3 has found credentials, as each search for none takes seconds.
        credentials = self._session.get_credentials() if route else None
        if route is None or credentials is None or not (version or "").isprintable():
            return None
        headers = {"Host": urlsplit(route.url).netloc, "Range": wanted, "User-Agent": route.user_agent}
        request = AWSRequest(
            "GET", route.url + quote(key), headers | ({"If-Match": version} if version else {})
        )
        S3SigV4Auth(credentials.get_frozen_credentials(), "s3", route.region).add_auth(request)
        reply = self._send(request)
        if reply is None:
            self._routes.pop(bucket, None)
        return reply

    def _note_request(self, request: AWSPreparedRequest, **_event: object) -> None:
        self._thread.request = request

    def _send(self, request: AWSRequest) -> RangeReply | None:
        url = urlsplit(str(request.url))
        lines = [f"GET {url.path} HTTP/1.1", *map(": ".join, request.headers.items())]
        idle = self._idle.setdefault(f"{url.scheme}://{url.netloc}", deque())
        connection = headers = None
        with suppress(OSError, HTTPException):
            connection = _still_open(idle) or self._connect(url.scheme, str(url.hostname), url.port)
            headers = connection.ask("\r\n".join([*lines, "", ""]))
        if connection is None:
            return None
        if headers is None:
            connection.close()
            return None

        def close(is_whole: bool) -> None:
            is_reusable = is_whole and headers.get("Connection", "").lower() != "close"
            if is_reusable and len(idle) < self._limits.connections:
                idle.append(connection)
            else:
                connection.close()

        return RangeReply(
            headers["ETag"], int(headers["Content-Length"]), connection.replies.readinto1, close
        )

    def _connect(self, scheme: str, host: str, port: int | None) -> _Connection:
        is_tls = scheme == "https"
        link = socket.create_connection((host, port or (443 if is_tls else 80)), self._limits.connect_timeout)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if is_tls:
            with link:
                link = self._tls.wrap_socket(link, server_hostname=host)
        link.settimeout(self._limits.read_timeout)
        return _Connection(link)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """Trusts the authorities that boto3 does, which it looks for in this order."""
        configured = botocore.session.get_session().get_config_variable("ca_bundle")
        bundle = configured or os.environ.get("REQUESTS_CA_BUNDLE") or get_cert_path(True)
        return ssl.create_default_context(cafile=bundle)


def _still_open(idle: deque[_Connection]) -> _Connection | None:
    """An idle connection is readable only if the server has closed it."""
    with suppress(IndexError):
        while wait_for_read((connection := idle.pop()).socket, 0):
            connection.close()
        return connection
    return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
