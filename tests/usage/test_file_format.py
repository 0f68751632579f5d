import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorahost.usage.file_format import encode_line, parse_line
from lorahost.usage.record import UsageRecord
from tests.usage.conftest import RECORD

NAMES = st.text(max_size=20) | st.sampled_from(["\ud800", "a\nb", "\u2028", "\r"])
COUNTS = st.integers(0, 2**40)
VALUES = st.none() | st.booleans() | st.integers() | st.floats() | NAMES | st.lists(st.integers(), max_size=1)


@given(st.builds(UsageRecord, st.just(RECORD.time), *[NAMES] * 2, *[st.none() | NAMES] * 2, *[COUNTS] * 4))
def test_any_record_is_one_line_and_reads_back(record):
    (line,) = encode_line(record).splitlines()
    assert parse_line(line) == record


@given(st.integers(0, 200), st.integers(0, 5), st.binary(max_size=5))
def test_damage_raises_only_value_error(start, length, inserted):
    line = encode_line(RECORD)
    with suppress(ValueError):
        parse_line(line[:start] + inserted + line[start + length :])


@given(st.sampled_from(UsageRecord._fields), VALUES)
def test_a_field_that_is_accepted_has_its_type(name, value):
    try:
        record = parse_line(json.dumps(RECORD._asdict() | {name: value}).encode())
    except ValueError as error:
        assert str(error) == f"has an invalid {name}"
    else:
        assert all(type(count) is int and count >= 0 for count in record[5:])
        assert all(type(text) is str for text in record[:3])


@pytest.mark.parametrize(
    "line",
    [
        b"[" * 100_000,
        b"[]",
        json.dumps(RECORD._asdict() | {"prompt": "text"}).encode(),
        encode_line(RECORD._replace(time="2026-03-31T12:00:00")),
        encode_line(RECORD._replace(time="2026-03-31T12:00:00+02:00")),
        encode_line(RECORD._replace(status=True)),
    ],
    ids=["deep", "array", "tenth field", "no zone", "not UTC", "boolean"],
)
def test_refused_lines(line):
    with pytest.raises(ValueError):
        parse_line(line)
