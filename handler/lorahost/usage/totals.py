"""Sums usage records by group, over a period."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from typing import NamedTuple

from lorahost.usage.file_format import day_of
from lorahost.usage.record import UsageRecord

# The values of the columns that are grouped by.
Group = tuple[str | None, ...]


class Period(NamedTuple):
    """The times from `since` up to, but not including, `until`."""

    since: datetime = datetime.min.replace(tzinfo=UTC)
    until: datetime = datetime.max.replace(tzinfo=UTC)

    def overlaps(self, day: date) -> bool:
        start, end = (datetime.combine(day, moment, UTC) for moment in (time.min, time.max))
        return self.since <= end and start < self.until

    def includes(self, record: UsageRecord) -> bool:
        return self.since <= datetime.fromisoformat(record.time) < self.until


@dataclass
class Totals:
    """The sums of one group. A request has failed if its status is 400 or more."""

    requests: int = 0
    failed_requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


def sum_usage(
    days: Iterable[Iterable[list[UsageRecord]]], columns: Sequence[str], period: Period
) -> dict[Group, Totals]:
    """Sums each day's files. A request with several lines counts once in each group that they fall in."""
    totals: dict[Group, Totals] = defaultdict(Totals)
    for files in days:
        # A request's lines are adjacent, so only a file's first and last request can go on in another file.
        # Remembering just those keeps the memory independent of the number of requests.
        counted_across_files: set[tuple[Group, str]] = set()
        for records in files:
            counted_in_file: set[tuple[Group, str]] = set()
            outer = (records[0].request_id, records[-1].request_id)
            for record in filter(period.includes, records):
                group = tuple(day_of(record) if name == "day" else getattr(record, name) for name in columns)
                sums = totals[group]
                counted = counted_across_files if record.request_id in outer else counted_in_file
                if (group, record.request_id) not in counted:
                    counted.add((group, record.request_id))
                    sums.requests += 1
                    sums.failed_requests += record.status >= 400
                sums.prompt_tokens += record.prompt_tokens
                sums.cached_tokens += record.cached_tokens
                sums.generated_tokens += record.generated_tokens
    return dict(totals)
