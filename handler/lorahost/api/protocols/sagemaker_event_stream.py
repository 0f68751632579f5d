"""AWS's binary event stream, in which SageMaker's `invoke_endpoint_with_response_stream` gets its reply."""

import struct
import zlib

CONTENT_TYPE = "application/vnd.amazon.eventstream"
_EVENT_HEADERS = {
    ":message-type": "event",
    ":event-type": "PayloadPart",
    ":content-type": "application/octet-stream",
}


def payload_part(payload: bytes) -> bytes:
    """One event: two lengths, their checksum, string headers (type 7), payload, checksum."""
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in _EVENT_HEADERS.items()
    )
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))
