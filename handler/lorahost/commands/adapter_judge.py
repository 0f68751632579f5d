"""A server's verdict on each adapter, without its engine: at a source, in the store or in the registry."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from lorahost.adapters.base_change import check_same_source, judge_base
from lorahost.adapters.prepared import Preparation, PreparedAdapter
from lorahost.adapters.records import UPLOAD, Version
from lorahost.adapters.registry.maintenance import Walk
from lorahost.adapters.registry.reader import Registry
from lorahost.adapters.sources.discovery import find_at, find_in_store, names_in_store
from lorahost.checkpoint.base_identity import BaseIdentity
from lorahost.errors import AdapterRefused, StorageError
from lorahost.preparer.convert.base_checkpoint import BaseCheckpoint
from lorahost.preparer.prepare import prepare_adapter
from lorahost.storage.locations import normalise


@dataclass
class Verdict:
    """The finding on one model or adapter: rows to print, and the reason if it is refused."""

    subject: str
    rows: list[tuple[str, str]] = field(default_factory=list)
    refusal: str | None = None


@dataclass(frozen=True)
class AdapterJudge:
    """Judges one adapter at a time, and keeps none of them on the disk."""

    base: BaseCheckpoint
    work: Path
    max_size: int
    # Raises the refusal of a prepared adapter that the server cannot run.
    check: Callable[[PreparedAdapter], None]

    def at_source(self, subject: str, src: str) -> Verdict:
        return self._judge(subject, partial(self._from_source, src))

    def in_store(self, location: str) -> Iterator[Verdict]:
        for name in names_in_store(location):
            if listing := find_in_store(location, name):
                yield self.at_source(f"{name} (store)", listing.src)

    def in_registry(self, location: str, identity: BaseIdentity) -> Iterator[Verdict]:
        """The versions that answer requests: each name's current one, and its candidate."""
        registry = Registry.open(location)
        registry.refresh()
        for name, record in Walk(registry).records():
            for digest in filter(None, (record.current, record.candidate)):
                stored = partial(self._from_registry, registry, identity, name, record.version(digest))
                yield self._judge(f"{name} ({record.role(digest)})", stored)

    def _judge(self, subject: str, obtain: Callable[[Verdict, Path], PreparedAdapter]) -> Verdict:
        verdict = Verdict(subject)
        try:
            with tempfile.TemporaryDirectory(dir=self.work) as scratch:
                prepared = obtain(verdict, Path(scratch))
                verdict.rows.append(("Version", prepared.digest))
                self.check(prepared)
        except (AdapterRefused, StorageError) as refusal:
            verdict.refusal = str(refusal)
        return verdict

    def _from_source(self, src: str, verdict: Verdict, scratch: Path) -> PreparedAdapter:
        preparation = prepare_adapter(src, self.base, scratch, max_size=self.max_size)
        verdict.rows += rows_of(preparation)
        return preparation.prepared

    def _from_registry(
        self,
        registry: Registry,
        identity: BaseIdentity,
        name: str,
        version: Version,
        verdict: Verdict,
        scratch: Path,
    ) -> PreparedAdapter:
        # A named merge is made again from its parts, which are judged under their own names.
        if change := None if version.recipe else judge_base(version, identity):
            verdict.rows.append(("Warning", change.warning))
        if version.base is None:
            unknown = "A registry of format 1 does not say which base it is for, so this one is assumed."
            verdict.rows.append(("Warning", unknown))
        if change and change.must_prepare_again:
            if version.src == UPLOAD or not find_at(normalise(version.src)):
                raise change.refusal(name, version)
            again = prepare_adapter(version.src, self.base, scratch, max_size=self.max_size)
            check_same_source(name, version, again)
            verdict.rows += [("Prepared again", f"from {version.src}"), *rows_of(again)]
            return again.prepared
        if (prepared := registry.download(version.digest, scratch / "prepared")) is None:
            raise StorageError("The registry has no such version any more. Run `lorahost registry check`.")
        return prepared


def rows_of(preparation: Preparation) -> list[tuple[str, str]]:
    return preparation.findings + [("Warning", text) for text in preparation.warnings]
