"""The stored form of the usage log: `v<format>/<UTC day>/<any name>.jsonl`, with a JSON object a line."""

import json
from datetime import datetime, timedelta
from typing import get_type_hints

from lorahost.usage.record import UsageRecord

FORMAT = 1
FORMAT_FOLDER = f"v{FORMAT}"
SUFFIX = ".jsonl"
_TYPES = get_type_hints(UsageRecord)


def day_of(record: UsageRecord) -> str:
    return record.time[:10]


def encode_line(record: UsageRecord) -> bytes:
    """The line is ASCII, so no name can break it or fail to encode."""
    return json.dumps(record._asdict()).encode() + b"\n"


def parse_line(line: bytes) -> UsageRecord:
    """Raises ValueError with a reason that can follow the line's number."""
    try:
        fields = json.loads(line.decode())
    except (ValueError, RecursionError):
        raise ValueError("is not valid JSON in UTF-8") from None
    if not isinstance(fields, dict) or fields.keys() != _TYPES.keys():
        raise ValueError(f"does not have exactly the fields {', '.join(_TYPES)}")
    for name, value in fields.items():
        is_number = isinstance(value, int)
        if not isinstance(value, _TYPES[name]) or (is_number and (isinstance(value, bool) or value < 0)):
            raise ValueError(f"has an invalid {name}")
    if not _is_utc(fields["time"]):
        raise ValueError("has an invalid time")
    return UsageRecord(**fields)


def _is_utc(time: str) -> bool:
    try:
        return datetime.fromisoformat(time).utcoffset() == timedelta(0)
    except ValueError:
        return False
