"""A repository on the Hugging Face Hub, or its cached copy when the hub cannot be reached."""

import errno
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from time import monotonic, sleep

from huggingface_hub import (
    HfApi,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from lorahost.errors import MissingFile, StorageError, StorageUnavailable
from lorahost.storage.folder import FolderStorage
from lorahost.storage.interfaces import FileEntry, Source, disk_errors, is_safe_name

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 20
# The hub counts requests in windows of five minutes.
_LONGEST_WAIT_SECONDS, _ATTEMPTS = 300, 4


class _RateLimited(StorageUnavailable):
    """The hub has answered 429, and asks for a pause of `seconds`."""

    def __init__(self, label: str, headers: httpx.Headers) -> None:
        super().__init__(
            f"The Hugging Face Hub is limiting requests, so {label} could not be fetched. Set HF_TOKEN, "
            "which has a limit of its own, or use a folder or an s3:// prefix."
        )
        limit, after = parse_ratelimit_headers(headers), headers.get("retry-after", "")
        self.seconds = int(after) if after.isdecimal() else limit.reset_in_seconds if limit else 5


class HubRepository(Source):
    """The files of one hub repository, all at one commit.

    Only `at_start_up` does it wait out a rate limit. Later it would hold a thread that other callers need.
    """

    def __init__(self, repository: str, revision: str | None = None, *, at_start_up: bool = False) -> None:
        self._at_start_up = at_start_up
        self.repository = repository
        self.revision = revision
        self.label = f"{repository}@{revision}" if revision else repository

    def entries(self, depth: int) -> Iterator[FileEntry]:
        return (entry for entry in self._listing if entry.name.count("/") <= depth)

    def download(self, entry: FileEntry, target: Path) -> None:
        """Takes a file from the hub's cache if it is there, but adds none: nothing would evict it."""
        cached = try_to_load_from_cache(self.repository, entry.name, revision=entry.version)
        with disk_errors(f"The local copy of {entry.name}"):
            if isinstance(cached, str):
                shutil.copyfile(cached, target)
                return
            with tempfile.TemporaryDirectory(dir=target.parent) as cache:
                with self._errors():
                    path = hf_hub_download(
                        self.repository, entry.name, revision=entry.version, cache_dir=cache
                    )
                Path(path).resolve().replace(target)

    def local_file(self, entry: FileEntry) -> Path:
        """The file in the hub's cache, from which a later start needs no network."""
        with self._errors():
            return Path(hf_hub_download(self.repository, entry.name, revision=entry.version))

    @cached_property
    def _listing(self) -> list[FileEntry]:
        """The repository's files. Each entry's version is the commit, so that all files come from one."""
        deadline = monotonic() + _LONGEST_WAIT_SECONDS
        for _ in range(_ATTEMPTS - 1 if self._at_start_up else 0):
            try:
                return self._list()
            except _RateLimited as limited:
                if limited.seconds > deadline - monotonic() + 1:
                    raise
                log.warning("The Hugging Face Hub is limiting requests. Waiting %d s.", limited.seconds)
                sleep(limited.seconds)
        return self._list()

    def _list(self) -> list[FileEntry]:
        try:
            with self._errors():
                info = HfApi().model_info(
                    self.repository, revision=self.revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
                )
                commit = info.sha or "main"
                return [
                    FileEntry(
                        file.rfilename, file.size or self._unlisted_size(file.rfilename, commit), commit
                    )
                    for file in info.siblings or ()
                    if is_safe_name(file.rfilename)
                ]
        except StorageUnavailable as unreachable:
            try:
                cached = snapshot_download(self.repository, revision=self.revision, local_files_only=True)
            except errors.LocalEntryNotFoundError:
                raise unreachable from None
            return [
                entry._replace(version=Path(cached).name) for entry in FolderStorage(Path(cached)).entries(3)
            ]

    def _unlisted_size(self, name: str, commit: str) -> int:
        """The size of a file for which a mirror lists none, or 0.

        Only weights at start-up are worth a request each, as a base's memory is estimated from them. An
        adapter is measured once it is downloaded.
        """
        if not self._at_start_up or "/" in name or not name.endswith((".safetensors", ".bin")):
            return 0
        url = hf_hub_url(self.repository, name, revision=commit)
        try:
            return get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS).size or 0
        except errors.EntryNotFoundError:
            return 0

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise StorageError(
                f"{self.label} is gated on the Hugging Face Hub. Accept its terms and set HF_TOKEN."
            ).transient() from None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
            raise self._absent() from None
        except errors.HfHubHTTPError as error:
            if error.response.status_code in (401, 403, 404):
                raise self._absent() from None
            if error.response.status_code == 429:
                raise _RateLimited(self.label, error.response.headers) from None
            raise self._unreachable(error) from None
        # The hub's own client, which is httpx in its 1.x and httpx2 since.
        except (httpx.HTTPError, OSError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise StorageUnavailable(
                    f"The disk filled up while {self.label} was downloaded. Put HF_HUB_CACHE and "
                    "option.cache_dir on a larger one."
                ) from None
            raise self._unreachable(error) from None

    def _absent(self) -> MissingFile:
        return MissingFile(
            f"{self.label} is neither a folder nor a repository on the Hugging Face Hub. Check the "
            "spelling; a private repository needs HF_TOKEN."
        )

    def _unreachable(self, error: Exception) -> StorageUnavailable:
        return StorageUnavailable(
            f"{self.label} is not a folder, and fetching it from the Hugging Face Hub failed "
            f"({type(error).__name__}). Without a network, use a folder or an s3:// prefix."
        )
