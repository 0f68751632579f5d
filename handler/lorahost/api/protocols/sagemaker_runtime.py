"""SageMaker Runtime's own calls, so that a boto3 client reaches this server as it would an endpoint."""

import struct
import zlib

from lorahost.api.adapter_selection import IDENTIFIER
from lorahost.api.call import Call, ResponseWriter, encode, with_custom_attributes

_COMPONENT = "x-amzn-sagemaker-inference-component"
_LONGEST_MESSAGE = 2048
_EVENT_HEADERS = {
    ":message-type": "event",
    ":event-type": "PayloadPart",
    ":content-type": "application/octet-stream",
}


def emulate_sagemaker_runtime(call: Call, *, event_stream: bool) -> None:
    forwarded = {
        IDENTIFIER: call.headers.get(_COMPONENT),
        "accept": call.headers.get("x-amzn-sagemaker-accept"),
    }
    # boto3's signature is for SageMaker, and would hide a key in the custom attributes.
    if call.headers.get("authorization", "").startswith("AWS4-"):
        del call.headers["authorization"]
    call.headers = with_custom_attributes(
        call.headers | {name: text for name, text in forwarded.items() if text}
    )
    call.writer = _RuntimeWriter(call.writer, event_stream=event_stream)


class _RuntimeWriter:
    def __init__(self, inner: ResponseWriter, *, event_stream: bool) -> None:
        self._inner, self._event_stream = inner, event_stream
        self._status = 200

    async def start(self, status: int, headers: dict[str, str], *, streamed: bool) -> None:
        self._status = status
        headers = headers | {
            "x-amzn-requestid": headers["x-request-id"],
            "x-amzn-invoked-production-variant": "local",
        }
        if status != 200 or self._event_stream:
            headers.pop("content-length", None)
        if status != 200:
            headers["x-amzn-errortype"] = "ModelError"
        elif self._event_stream:
            headers["x-amzn-sagemaker-content-type"] = headers["content-type"]
            headers["content-type"] = "application/vnd.amazon.eventstream"
        await self._inner.start(200 if status == 200 else 424, headers, streamed=streamed)

    async def write(self, data: bytes, *, last: bool) -> None:
        if self._status != 200:
            data = _model_error(self._status, data.decode())
        elif self._event_stream and data:
            data = _payload_part(data)
        await self._inner.write(data, last=last)


def _model_error(status: int, body: str) -> bytes:
    side, original = "client" if status < 500 else "server", body[:_LONGEST_MESSAGE]
    return encode(
        {
            "ErrorCode": f"{side.upper()}_ERROR_FROM_MODEL",
            "Message": f'Received {side} error ({status}) from primary with message "{original}".',
            "OriginalStatusCode": status,
            "OriginalMessage": original,
        }
    )


def _payload_part(payload: bytes) -> bytes:
    """AWS's event-stream framing: lengths, their checksum, string headers (type 7), payload, checksum."""
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in _EVENT_HEADERS.items()
    )
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))
