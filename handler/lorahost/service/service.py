"""The service that the HTTP server and the DJL entry point both call."""

import time
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace

from lorahost.adapter_features import Feature
from lorahost.adapters.recipe import Recipe
from lorahost.adapters.records import readings
from lorahost.adapters.sources.discovery import base_names
from lorahost.current_tenant import current_tenant
from lorahost.engine.interface import Engine, EngineSession, TokenUsage
from lorahost.errors import (
    BadRequest,
    Forbidden,
    InvalidRequest,
    StorageUnavailable,
    UnknownAdapter,
    safe_repr,
)
from lorahost.service.adapter_service import AdapterService
from lorahost.service.admission.admission import Admission
from lorahost.service.admission.call_gate import CallGate
from lorahost.service.admission.slots import SlotNeed
from lorahost.service.admission.ticket import Ticket
from lorahost.service.cache.tiers import LoadedAdapter
from lorahost.service.formatters import Formatters
from lorahost.service.merge_names import MERGE, merge_name, share_name
from lorahost.service.metrics import BASE, Finished, Metrics
from lorahost.service.resolvers.resolver import AdapterRef, Resolved
from lorahost.service.scrape.page import MetricsPage
from lorahost.settings import Settings
from lorahost.tenants.directory import TenantDirectory
from lorahost.tenants.tenant import Tenant
from lorahost.usage.log import UsageLog

_TURN_ON = "Set option.enable_lora=true and restart."
# With a file of tenants, the one that calls with the operator's key belong to.
_OPERATOR = Tenant("(operator)")


@dataclass
class AdapterUse:
    """What one call has used of one adapter, or of the base."""

    # None is the base.
    adapter: str | None = None
    version: str | None = None
    tokens: TokenUsage = field(default_factory=TokenUsage)


# By the name that the request gave.
Uses = dict[str | None, AdapterUse]


@dataclass(frozen=True)
class Lease:
    """One version of one adapter, or the base, held for one call."""

    session: EngineSession
    formatters: Formatters
    # Call its `expect` once, before generating and after checking the request.
    gate: CallGate
    _adapter: LoadedAdapter | None = None

    @property
    def version(self) -> str | None:
        return self._adapter.handle.prepared.digest if self._adapter else None

    @property
    def has_own_formatters(self) -> bool:
        return self._adapter is not None and self._adapter.formatters != Formatters()


@dataclass
class Service:
    """The model and its adapters, as every route uses them."""

    settings: Settings
    engine: Engine
    admission: Admission
    _adapters: AdapterService | None
    _formatters: Formatters
    metrics: Metrics
    tenants: TenantDirectory | None = None
    usage_log: UsageLog | None = None

    def __post_init__(self) -> None:
        self.base_names = base_names(self.settings)
        self.metrics_page = MetricsPage(self.settings, self.admission, self._adapters, self.metrics)

    @property
    def has_adapters(self) -> bool:
        return self._adapters is not None

    @property
    def adapters(self) -> AdapterService:
        if self._adapters is None:
            raise BadRequest(f"Adapters are off on this server. {_TURN_ON}")
        return self._adapters

    def tenant_of(self, keyed: Tenant | None, adapter: str | None) -> Tenant:
        """Whose share and bill a call is on: its key's tenant, or without a file of tenants its adapter."""
        return keyed or (_OPERATOR if self.tenants else Tenant(share_name(adapter or BASE)))

    @asynccontextmanager
    async def lease(
        self, ref: AdapterRef | None, ticket: Ticket, uses: Uses, sticky_key: str, *, runs: bool = True
    ) -> AsyncIterator[Lease]:
        """Holds the adapter's version for the block, and then adds what was used to `uses`.

        Calls with the same `sticky_key` get the same version during a rollout.
        A lease that only lends the base's tokenizer and formatters to a list of adapters never `runs`.
        """
        started, ok = time.monotonic(), False
        ref = ref if ref and ref.name not in self.base_names else None
        # No adapter has a longer name, and a refused request's must not fill the logs.
        name = ref.name[:256] if ref else None
        # Other spellings of an adapter bring no further share.
        counted_as = self._canonical_name(ref, ticket.tenant)[:256] if ref and self._adapters else name
        tenant, resolved = self.tenant_of(ticket.tenant, counted_as), None
        current_tenant.set(tenant.name)
        gate = CallGate(self.admission, ticket, tenant, self.metrics.load_seconds.labels("device").observe)
        session = self.engine.session(self.settings.served_model_name, None, tenant.name, gate)
        if not runs:
            yield Lease(session, self._formatters, gate)
            return
        use = uses.setdefault(ref.name[:512] if ref else None, AdapterUse(counted_as))
        self._check_access(ticket.tenant, ref)
        self.admission.enter(ticket, tenant)
        # Routers know adapters by name, and no request can name a recipe.
        is_recipe = bool(ref and ref.recipe)
        routed_as = ref.name if ref and not is_recipe else ""
        async with AsyncExitStack() as holds:
            holds.push_async_callback(gate.close)
            if ref:
                holds.enter_context(self.admission.adapter_call(share_name(counted_as or "")))
                with self.admission.waiting_for_adapter(routed_as):
                    await self._take_merge_turn(gate, ref.recipe)
                    resolved = await self._resolve(ref, sticky_key, ticket.tenant)
                    await self._take_merge_turn(gate, resolved.named_recipe)
                use.adapter, use.version = counted_as if ref.recipe else resolved.name, resolved.digest
            try:
                lease = Lease(session, self._formatters, gate)
                if ref and resolved:
                    in_host = self.adapters.tiers.in_host(resolved.digest, resolved.refetch)
                    with self.admission.waiting_for_adapter(routed_as):
                        loaded = await gate.adapter_holds.enter_async_context(in_host)
                    if not is_recipe:
                        spelling = ref.name if resolved.name in readings(ref.name) else None
                        loaded.note_name(resolved.name, spelling)
                    features = loaded.handle.prepared.summary.features
                    gate.need = SlotNeed(resolved.digest, Feature.VOCABULARY in features)
                    session = self.engine.session(ref.name, loaded.handle, tenant.name, gate)
                    lease = Lease(session, loaded.formatters.over(self._formatters), gate, loaded)
                holds.push_async_callback(session.close)
                yield lease
                ok = True
            finally:
                tokens, seconds = session.usage, time.monotonic() - started
                use.tokens += tokens
                first_token = gate.first_token_at and gate.first_token_at - started
                finished = Finished(seconds, first_token, tokens.prompt, tokens.generated, ok)
                self.metrics.finished(MERGE if is_recipe else use.adapter, finished)
                if resolved and resolved.is_in_rollout:
                    self.metrics.finished_in_rollout(resolved.name, resolved.role, finished)

    @asynccontextmanager
    async def own_lease(self, ref: AdapterRef | None) -> AsyncIterator[Lease]:
        """A lease for a command's own work, which no route or tenant stands behind."""
        with self.admission.inference_call(ticket := Ticket(None, lambda _reason: None)):
            async with self.lease(ref, ticket, {}, uuid.uuid4().hex) as lease:
                yield lease

    async def is_adapter(self, name: str, tenant: Tenant | None) -> bool:
        """Whether this caller has an adapter of that name. Through an outage, the last answer stands."""
        if not self._adapters or (tenant and not tenant.owns(name)):
            return False
        if await self._adapters.catalog.find(name):
            return True
        try:
            return bool(await self._adapters.resolver.in_store(name))
        except StorageUnavailable:
            if (last := self._adapters.on_demand.peek(name)) is None:
                raise
            return last.listing is not None

    def _canonical_name(self, ref: AdapterRef, tenant: Tenant | None) -> str:
        if ref.recipe:
            parts = (replace(ref, name=name, recipe=None) for name in ref.recipe.ids)
            return merge_name(self._canonical_name(part, tenant) for part in parts)
        return self.adapters.resolver.canonical_name(AdapterRef(ref.name) if tenant else ref)

    async def _take_merge_turn(self, gate: CallGate, recipe: Recipe | None) -> None:
        if recipe:
            await gate.adapter_holds.enter_async_context(self.adapters.merges.turn(recipe))

    async def _resolve(self, ref: AdapterRef, sticky_key: str, tenant: Tenant | None) -> Resolved:
        if ref.as_component and (tenant is None or tenant.owns(ref.name)):
            await self.adapters.components.load_if_unpacked(ref.name)
        if tenant is None:
            return await self.adapters.resolver.resolve(ref, sticky_key)
        # A tenant's name for an adapter is never taken for a path or a bucket.
        own = AdapterRef(ref.name, recipe=ref.recipe)
        return await self.adapters.resolver.resolve(own, sticky_key, tenant.owns)

    def _check_access(self, tenant: Tenant | None, ref: AdapterRef | None) -> None:
        if ref and not self._adapters:
            raise InvalidRequest(
                f"{safe_repr(ref.name)} is not this server's model, and adapters are off. {_TURN_ON}"
            )
        if ref and ref.recipe:
            if ref.beside not in self.base_names:
                raise InvalidRequest(
                    f"The request names both `merged_adapters` and the adapter {safe_repr(ref.beside)}. "
                    f"Remove one. Beside a merge, `model` is {self.settings.served_model_name!r}."
                )
            self.adapters.resolver.merges.check(ref.recipe, tenant.owns if tenant else lambda _: True)
        # Before any look-up, so that neither the answer nor its time says whether the adapter exists.
        elif tenant and ref and not any(map(tenant.owns, readings(ref.name))):
            raise UnknownAdapter(ref.name)
        if tenant and not ref and not tenant.base:
            raise Forbidden("This key may not call the base model. Name one of your adapters.")
