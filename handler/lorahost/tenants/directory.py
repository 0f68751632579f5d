"""The tenants that the server knows, kept in step with the file that option.tenants names."""

import asyncio
import logging
from contextlib import closing
from functools import partial

from lorahost.errors import SettingsError, StorageError
from lorahost.processes.fork_server import ForkServer, Ready
from lorahost.storage.locations import open_parent
from lorahost.tenants.document import MAX_BYTES
from lorahost.tenants.keys import key_hash
from lorahost.tenants.schema import parse_tenants
from lorahost.tenants.tenant import Tenant

log = logging.getLogger(__name__)

# A larger file is parsed in another process. In a thread it would contend with the event loop for the GIL.
_MAX_BYTES_IN_THREAD = 64 * 2**10


class TenantDirectory:
    """Finds tenants by key, in the last good version of the file. `failing` says that a later read failed."""

    def __init__(self, location: str, interval: float) -> None:
        self._location, self._interval = location, interval
        self._by_key_hash: dict[str, Tenant] = {}
        # The version last parsed, and why it was refused if it was. No version is parsed twice.
        self._version: str | None = None
        self._refusal: str | None = None
        self.failing = False

    async def open(self) -> None:
        """Reads the file or raises SettingsError, and then reads it again at every interval."""
        await self._refresh()
        self._polling = asyncio.create_task(self._poll())

    def find(self, key: str) -> Tenant | None:
        return self._by_key_hash.get(key_hash(key))

    async def _poll(self) -> None:
        logged = None
        while True:
            await asyncio.sleep(self._interval)
            try:
                await self._refresh()
            except Exception as error:
                # Compared by cause and version, since an outage's message can differ at each attempt.
                failure = type(error.__cause__ or error), self._version
                if failure != logged:
                    log.exception("The tenants file was not read, so its last good version stays in force")
                self.failing, logged = True, failure
            else:
                if self.failing:
                    log.info("The tenants file can be read again")
                self.failing, logged = False, None

    async def _refresh(self) -> None:
        if changed := await asyncio.to_thread(_read_if_changed, self._location, self._version):
            data, version = changed
            try:
                self._by_key_hash, self._refusal = await _parse_off_loop(data, self._location), None
            except SettingsError as error:
                self._refusal = str(error)
            else:
                log.info("Read the tenants file", extra={"fields": {"keys": len(self._by_key_hash)}})
            self._version = version
        if self._refusal:
            raise SettingsError(self._refusal)


def read_tenants(location: str) -> dict[str, Tenant]:
    """Tenants by key hash, read once. Raises SettingsError as `TenantDirectory.open` does."""
    found = _read_if_changed(location, None)
    return parse_tenants(found[0] if found else b"", location)


def _read_if_changed(location: str, version: str | None) -> tuple[bytes, str] | None:
    try:
        # Links are resolved at each read, because Kubernetes updates a ConfigMap by swapping one.
        storage, name = open_parent(location)
        return storage.read_if_changed(name, version, MAX_BYTES)
    except StorageError as error:
        raise SettingsError(
            f"The tenants file cannot be read: {error} option.tenants must name a YAML or JSON file "
            f"of at most {MAX_BYTES // 2**20} MiB."
        ) from error


async def _parse_off_loop(data: bytes, label: str) -> dict[str, Tenant]:
    if len(data) <= _MAX_BYTES_IN_THREAD:
        return await asyncio.to_thread(parse_tenants, data, label)
    set_up = partial(_parse_and_exit, data, label)
    with closing(ForkServer("parses the tenants file", set_up)) as process:
        await asyncio.to_thread(process.start, set_up, fork=False)
        # Unpickling calls Python code for each Tenant, so this thread does not hold the GIL for long.
        return await asyncio.to_thread(process.wait_until_ready)


def _parse_and_exit(data: bytes, label: str) -> Ready[dict[str, Tenant]]:
    """The set-up of a fork server that has no children to serve, and so ends once it has replied."""
    return Ready(parse_tenants(data, label), serve=None)
