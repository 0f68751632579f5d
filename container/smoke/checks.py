"""What the smoke test asks of a running server, as SageMaker and a user's boto3 client would."""

import json
import subprocess
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlencode

import boto3
from engines import SmokeFailure

PROMPT = "The capital of France is"
TOKENS = 12
ADAPTER = "smoke"
# SageMaker's own limits.
STARTUP_SECONDS = 480
PING_SECONDS = 2
STOP_SECONDS = 30

_BODY = {"inputs": PROMPT, "parameters": {"max_new_tokens": TOKENS, "do_sample": False, "details": True}}


def expect(holds: bool, failure: str) -> None:
    if not holds:
        raise SmokeFailure(failure)


class Server:
    def __init__(self, session: boto3.Session, port: int) -> None:
        self._port = port
        self._runtime: Any = session.client("sagemaker-runtime", endpoint_url=f"http://127.0.0.1:{port}")

    def wait_for_ping(self, process: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + STARTUP_SECONDS
        while time.monotonic() < deadline:
            expect(
                process.poll() is None, f"The server ended with status {process.returncode} as it started."
            )
            with suppress(OSError, HTTPException):
                if self._http("GET", "/ping", PING_SECONDS)[0] == 200:
                    return
            time.sleep(0.5)
        raise SmokeFailure(f"/ping did not pass within {STARTUP_SECONDS} s.")

    def register(self, src: str) -> None:
        status, reply = self._http("POST", f"/adapters?{urlencode({'name': ADAPTER, 'src': src})}", 60)
        expect(status == 200, f"Registering the adapter gave {status}: {reply}")

    def tokens(self, adapter: str | None) -> list[int]:
        reply = json.load(self._runtime.invoke_endpoint(**_call(adapter, _BODY))["Body"])
        # With TGI's replies configured, it is wrapped in a list.
        (only,) = reply if isinstance(reply, list) else [reply]
        return [token["id"] for token in only["details"]["tokens"]]

    def streamed_tokens(self, adapter: str) -> list[int]:
        reply = self._runtime.invoke_endpoint_with_response_stream(**_call(adapter, _BODY | {"stream": True}))
        lines = b"".join(event["PayloadPart"]["Bytes"] for event in reply["Body"]).splitlines()
        return [json.loads(line.removeprefix(b"data:"))["token"]["id"] for line in lines if line.strip()]

    def _http(self, method: str, path: str, timeout: float) -> tuple[int, str]:
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=timeout)) as connection:
            connection.request(method, path)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()


def _call(adapter: str | None, body: dict[str, Any]) -> dict[str, str]:
    named = {"InferenceComponentName": adapter} if adapter else {}
    return {"EndpointName": "smoke", "ContentType": "application/json", "Body": json.dumps(body), **named}
