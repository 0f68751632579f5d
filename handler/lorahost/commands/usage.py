"""`lorahost usage`: the sums of a usage log, as a table or as CSV."""

import csv
import sys
from collections.abc import Sequence
from dataclasses import astuple, fields
from datetime import UTC, datetime

from rich.cells import cell_len
from rich.console import Console
from rich.progress import track

from lorahost.errors import SettingsError, StorageError, safe_repr
from lorahost.usage.reader import UsageReader
from lorahost.usage.totals import Period, Totals, sum_usage

_SUMS = [field.name for field in fields(Totals)]
# A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")


def print_usage(
    location: str, columns: Sequence[str], since: str | None, until: str | None, *, as_csv: bool
) -> None:
    """Prints the sums of all that can be read, and then raises if anything could not."""
    period = _period(since, until)
    reader = UsageReader(location, report=lambda message: print(_printable(message), file=sys.stderr))
    days = list(filter(period.overlaps, reader.days()))
    shown = track(
        days, "Reading", console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    )
    totals = sum_usage(map(reader.files, shown), columns, period)
    groups = sorted(totals, key=lambda group: [name or "" for name in group])
    if as_csv:
        rows = ([*map(_csv_cell, group), *astuple(totals[group])] for group in groups)
        csv.writer(sys.stdout, lineterminator="\n").writerows([[*columns, *_SUMS], *rows])
    else:
        cells = (
            [*map(_table_cell, group), *(f"{count:,}" for count in astuple(totals[group]))]
            for group in groups
        )
        _print_table([[name.upper() for name in (*columns, *_SUMS)], *cells], text_columns=len(columns))
    if reader.damaged:
        raise StorageError(
            "These sums leave out the damaged or misplaced lines and files named above. Mend, move or "
            "remove them, and run this again."
        )


def _period(since: str | None, until: str | None) -> Period:
    given = {"since": since, "until": until}
    period = Period(**{name: _time(name, text) for name, text in given.items() if text is not None})
    if period.since >= period.until:
        raise SettingsError("--until must be later than --since. For one day, give --until the next day.")
    return period


def _time(flag: str, text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise SettingsError(
            f"--{flag} {safe_repr(text)} is not a date or a time. Write 2026-03-01 or 2026-03-01T12:00."
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _printable(text: str) -> str:
    """Escapes control characters, so that a user's text cannot start a line or steer the terminal."""
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


def _csv_cell(name: str | None) -> str:
    text = _printable(name or "")
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _table_cell(name: str | None) -> str:
    return "-" if name is None else _printable(name)


def _print_table(rows: Sequence[Sequence[str]], text_columns: int) -> None:
    """Aligns text to the left and numbers to the right. No cell is cut, whatever the terminal's width."""
    widths = [min(64, max(map(cell_len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        pairs = enumerate(zip(row, gaps, strict=True))
        print("  ".join(cell + gap if index < text_columns else gap + cell for index, (cell, gap) in pairs))
