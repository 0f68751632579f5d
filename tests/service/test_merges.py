"""Merges in the service: made once, following their parts, within their limits, and under a name."""

import asyncio
import dataclasses
import itertools
import json
from contextlib import AsyncExitStack, asynccontextmanager

import numpy
import pytest
from safetensors.numpy import save_file

from lorahost.adapters.merge_job import MergeJob
from lorahost.adapters.prepared import Preparation, open_prepared
from lorahost.adapters.recipe import Recipe
from lorahost.adapters.registry.maintenance import check
from lorahost.adapters.registry.reader import Registry
from lorahost.api.adapter_selection import select_adapter
from lorahost.errors import (
    AdapterRefused,
    Conflict,
    Forbidden,
    InvalidRequest,
    StorageUnavailable,
    UnknownAdapter,
)
from lorahost.service.admission.ticket import Ticket
from lorahost.service.cache import merge_claims
from lorahost.tenants.directory import TenantDirectory
from lorahost.tenants.keys import key_hash
from lorahost.tenants.tenant import Tenant
from tests.service.conftest import SIZE, Replica, sequence_request, settle, until, write_adapter

ACME, GLOBEX = (Tenant(name, (f"{name}/*",), manage=True) for name in ("acme", "globex"))


def recipe(*ids, weight=1, strategy="cat"):
    return {"ids": list(ids), "weights": [weight] * len(ids), "merge_strategy": strategy}


class MergingReplica(Replica):
    """A merge's text is its parts' with their weights, as `1 a + 1 b`. Merging waits while `go` is clear."""

    def __init__(self, work, **options):
        super().__init__(work, **options)
        self.jobs, self.go = [], asyncio.Event()
        self.go.set()

    async def _prepare(self, src, label, scratch):
        if not isinstance(src, MergeJob):
            return dataclasses.replace(await super()._prepare(src, label, scratch), scaling=1.5)
        self.jobs.append(src)
        await self.go.wait()
        if self.failures:
            raise self.failures.pop(0)
        pairs = zip(src.recipe.weights, src.parts, strict=True)
        text = " + ".join(f"{weight:g} {part.summary.peak_tensor}" for weight, part in pairs)
        summary = src.parts[0].summary.model_copy(update={"peak_tensor": text})
        tensors = {"embed:b": numpy.zeros(SIZE, "uint8")}
        save_file(tensors, scratch / "prepared", {"lorahost": summary.model_dump_json()})
        return Preparation(open_prepared(scratch / "prepared"), [], [])

    @asynccontextmanager
    async def merging(self, merged, key="", *, tenant=None, uses=None, **body):
        ref, ticket = select_adapter(None, body | {"merged_adapters": merged}), Ticket(tenant, lambda _: None)
        with self.admission.inference_call(ticket):
            async with self.service.lease(ref, ticket, {} if uses is None else uses, key) as lease:
                yield lease

    async def merged(self, *given, **options):
        async with self.merging(*given, **options) as lease:
            lease.gate.expect(1)
            async with lease.gate.admit(sequence_request()):
                return lease.session.text

    async def name(self, name, merged, status=200, **more):
        return await self.http(
            "POST", "/adapters", status, body={"name": name, "merged_adapters": merged} | more
        )


@pytest.fixture
def start(tmp_path):
    numbers = itertools.count()

    async def start(*names, **options):
        replica = MergingReplica(tmp_path / f"replica-{next(numbers)}", **options)
        await replica.adapters.open({})
        for name in names:
            await replica.register(name)
        return replica

    return start


async def test_a_merge_is_made_once_and_follows_its_parts(start, tmp_path):
    write_adapter(tmp_path / "store/b", "b")
    replica = await start("a", adapter_store=str(tmp_path / "store"), adapter_refresh_interval=0.001)
    first = (await replica.register("same", "a")).digest
    assert set(await asyncio.gather(*(replica.merged(recipe("a", "b")) for _ in range(9)))) == {"1 a + 1 b"}
    assert await replica.merged(recipe("same", "b")) == "1 a + 1 b" and len(replica.jobs) == 1
    await replica.update("a", "a2")
    write_adapter(tmp_path / "store/b", "b22")
    await asyncio.sleep(0.002)
    assert await replica.merged(recipe("a", "b")) == "1 a2 + 1 b22"
    assert await replica.merged(recipe(f"a@{first[:8]}", "b")) == "1 a + 1 b22"
    assert await replica.merged(recipe("a", weight=3)) == "3 a2"
    assert await replica.merged(recipe("a", weight=3, strategy="ties")) == "a2"


async def test_a_caller_gets_the_version_of_a_part_that_it_would_get_alone(start):
    replica = await start("a")
    await replica.name("mix", recipe("a", weight=2))
    await replica.update("a", "a2", traffic=50)
    alone = {key: f"2 {await replica.call('a', key)}" for key in map(str, range(30))}
    assert {key: await replica.merged(recipe("a", weight=2), key) for key in alone} == alone
    assert {key: await replica.call("mix", key) for key in alone} == alone
    assert set(alone.values()) == {"2 a", "2 a2"} and len(replica.jobs) == 2


async def test_what_a_request_may_not_merge(start):
    replica = await start("a", "b", max_merge_parts=2)
    for merged, body, reason in (
        (recipe("a", "b", "a"), {}, "option.max_merge_parts=2"),
        (recipe("a", "lmi"), {}, "'lmi' is the base"),
        (recipe("a"), {"model": "b"}, "both `merged_adapters` and the adapter 'b'"),
        (recipe("a"), {"model": "lmi", "adapters": "b"}, "the adapter 'b'"),
        (recipe("a"), {"parameters": {"adapter_id": "a"}}, "the adapter 'a'"),
        (recipe("a"), {"adapters": ["a", "b"]}, "a list of `adapters`"),
        (recipe("a"), {"parameters": {"merged_adapters": recipe("b")}}, "both in `parameters` and"),
        (None, {"merge_adapters": recipe("a")}, "The field is `merged_adapters`"),
        ("a", {}, "must be an object"),
    ):
        with pytest.raises(InvalidRequest, match=reason):
            await replica.merged(merged, **body)
    assert not replica.jobs and await replica.merged(recipe("a", "b"), model="lmi") == "1 a + 1 b"


async def test_a_refusal_is_remembered_and_names_only_the_callers_adapters(start):
    replica = await start("acme/a")
    await replica.register("globex/a", "acme/a")
    replica.failures += [AdapterRefused("Killed.").transient(), AdapterRefused("Part 1 is odd.")]
    with pytest.raises(StorageUnavailable):
        await replica.merged(recipe("acme/a"), tenant=ACME)
    for tenant in (ACME, GLOBEX):
        with pytest.raises(AdapterRefused) as refusal:
            await replica.merged(recipe(f"{tenant.name}/a"), tenant=tenant)
        assert str(refusal.value) == f"Cannot merge '{tenant.name}/a' (part 1). Part 1 is odd."
    assert len(replica.jobs) == 2


async def test_a_damaged_part_or_merge_is_made_again(start):
    replica = await start("a", "b", max_loras=1, max_cpu_loras=1)
    disk = replica.adapters.tiers.disk
    part = disk.get(replica.catalog.peek("a").current).path
    part.write_bytes(part.read_bytes()[:-1] + b"\1")
    async with replica.merging(recipe("a", weight=2)) as lease:
        assert replica.prepared == ["a", "b", "a"]
    await replica.call("b")
    disk.get(lease.version).path.write_bytes(b"damaged")
    assert await replica.merged(recipe("a", weight=2)) == "2 a" and len(replica.jobs) == 2


async def test_a_caller_needs_the_right_to_every_part(start):
    replica = await start("acme/a", "globex/a")
    await replica.merged(recipe("acme/a", "globex/a"))
    for other in ("globex/a", "globex/absent"):
        with pytest.raises(UnknownAdapter) as refusal:
            await replica.merged(recipe("acme/a", other), tenant=ACME)
        assert str(refusal.value) == str(UnknownAdapter(other))
    assert await replica.merged(recipe("acme/a", weight=2), tenant=ACME) == "2 acme/a"


async def test_new_weights_push_out_only_their_own_tenants_merges(start):
    limits = {
        "adapter_cache_size": 10 * SIZE,
        "merge_cache_size": 6 * SIZE,
        "max_loras": 2,
        "max_cpu_loras": 4,
    }
    replica = await start("acme/a", "globex/a", "globex/b", **limits)
    await replica.call("globex/a", tenant=GLOBEX)
    await replica.merged(recipe("globex/a", weight=2), tenant=GLOBEX)
    for weight in range(2, 40):
        assert await replica.merged(recipe("acme/a", weight=weight), tenant=ACME) == f"{weight} acme/a"
    await settle()
    assert set(replica.engine.loaded.values()) == {"globex/a", "2 globex/a", "38 acme/a", "39 acme/a"}
    assert len(replica.adapters.tiers.disk) == 3 + 5
    await replica.merged(recipe("globex/a", weight=2), tenant=GLOBEX)
    await replica.call("globex/b", tenant=GLOBEX)
    assert len(replica.jobs) == 39 and len(replica.prepared) == 3


async def test_a_tenant_has_few_merges_in_use_at_once(start):
    replica = await start("acme/a", "globex/a", max_loras=2)
    await replica.name("acme/mix", recipe("acme/a", weight=50))
    async with AsyncExitStack() as holds:
        for weight in (2, 3):
            await holds.enter_async_context(replica.merging(recipe("acme/a", weight=weight), tenant=ACME))
        calls = [replica.merged(recipe("acme/a", weight=weight), tenant=ACME) for weight in range(4, 20)]
        flood = list(map(asyncio.create_task, [*calls, replica.call("acme/mix", tenant=ACME)]))
        assert await replica.merged(recipe("globex/a", weight=2), tenant=GLOBEX) == "2 globex/a"
        assert len(replica.jobs) == 4 and not any(call.done() for call in flood)
    assert len(set(await asyncio.gather(*flood))) == 17


async def test_callers_who_hang_up_leave_no_backlog_in_the_preparer(start):
    replica = await start("acme/a", "globex/a")
    replica.go.clear()
    for weight in range(2, 30):
        call = asyncio.create_task(replica.merged(recipe("acme/a", weight=weight), tenant=ACME))
        await settle()
        call.cancel()
    other = asyncio.create_task(replica.merged(recipe("globex/a", weight=2), tenant=GLOBEX))
    await until(lambda: len(replica.jobs) == 3)
    await replica.register("while-merges-wait")
    replica.go.set()
    assert await other == "2 globex/a"
    assert await replica.merged(recipe("acme/a", weight=29), tenant=ACME) == "29 acme/a"
    assert len(replica.jobs) == 4


async def test_new_weights_bring_no_share_and_no_series(start):
    replica = await start("a", "b")
    version, shares = replica.catalog.peek("a").current[:8], set()
    for weight, ids in enumerate((["a"], ["a", "b"], [f"a@{version}", "b", "a"]), 2):
        async with replica.merging(recipe(*ids, weight=weight), uses=(uses := {})) as lease:
            (use,) = uses.values()
            shares |= {lease.gate.tenant.name, replica.service.tenant_of(None, use.adapter).name}
            replica.service.metrics.ended("ok", [(use.adapter, use.version)])
    assert shares == {"(merge) a"}
    assert (use.adapter, use.version) == ("(merge) a + b + a", lease.version)
    assert replica.metric("requests_total", adapter="(merge)") == 3
    labels = [sample.labels for family in replica.series.collect() for sample in family.samples]
    assert {one["adapter"] for one in labels if "adapter" in one} == {"(merge)", "(other)"}
    assert replica.adapters.residency.in_host().keys() == {"a", "b"}


async def test_a_named_merge_follows_its_parts_on_every_replica(start, tmp_path):
    shared = {"adapter_registry": str(tmp_path / "registry"), "adapter_refresh_interval": 0.01}
    one = await start("a", "b", **shared)
    await one.name("mix", recipe("a", "b", weight=0.5, strategy="linear"), pin=True)
    two = await start(**shared)
    assert await two.call("mix") == "0.5 a + 0.5 b" and two.jobs[0].scalings == (1.5, 1.5)
    await one.update("b", "b2")
    for replica in (one, two):
        await until(lambda replica=replica: replica.engine.pinned[0] == ["0.5 a + 0.5 b2"])
        assert await replica.call("mix") == "0.5 a + 0.5 b2"
    described = await two.http("GET", "/adapters/mix")
    assert described["merged_adapters"]["ids"] == ["a", "b"] and described["loaded"] == "host"
    assert "mix" in two.adapters.residency.in_host()
    assert not check(Registry.open(shared["adapter_registry"]), deep=True).damage
    await one.admin.unregister("b")
    with pytest.raises(AdapterRefused, match=r"'mix' is a merge, and a part is gone.*'b'"):
        await one.call("mix")
    await one.register("b", "b3")
    assert await one.call("mix") == "0.5 a + 0.5 b3"


async def test_a_named_merge_is_updated_rolled_out_and_rolled_back(start):
    replica = await start("a", "b")
    await replica.name("mix", json.dumps(recipe("a", "b")))
    first = await replica.http("GET", "/adapters/mix")
    await replica.http(
        "POST", "/adapters/mix/update", body={"merged_adapters": recipe("b", weight=2)}, traffic=50
    )
    assert {await replica.call("mix", str(key)) for key in range(30)} == {"1 a + 1 b", "2 b"}
    await replica.http("POST", "/adapters/mix/promote")
    await replica.update("a", "a2")
    assert await replica.call(f"mix@{first['version'][:8]}") == "1 a2 + 1 b"
    await replica.http("POST", "/adapters/mix/rollback")
    assert await replica.call("mix") == "1 a2 + 1 b"
    await replica.update("mix", "plain")
    assert await replica.call("mix") == "plain"
    await replica.http("POST", "/adapters/mix/update", src=first["src"])
    assert await replica.call("mix") == "1 a2 + 1 b"


async def test_what_cannot_be_named(start):
    replica = await start("a", "b")
    await replica.name("mix", recipe("a", "b"))
    for merged, more, status, reason in (
        (recipe("mix", "a"), {}, 424, "'mix' is a merge itself"),
        (recipe("absent"), {}, 424, "No adapter is named 'absent'"),
        (recipe("a"), {"src": "/folder"}, 400, "not both"),
        ({"ids": ["a"]}, {}, 400, "weights"),
        ("{", {}, 400, "must be a JSON object"),
    ):
        assert reason in (await replica.name("new", merged, status, **more))["message"]
    refusal = await replica.http(
        "POST", "/adapters/a/update", 400, body={"merged_adapters": recipe("a", "b")}
    )
    assert "cannot be a part of itself" in refusal["message"] and await replica.names() == ["a", "b", "mix"]
    await replica.admin.update("a", Recipe.read(recipe("b", weight=2)), preload=None, pin=None)
    with pytest.raises(AdapterRefused, match="'a' is a merge itself"):
        await replica.call("mix")


async def test_a_tenant_names_and_sees_only_merges_of_its_own_adapters(start, tmp_path):
    replica = await start("acme/a", "globex/a")
    await replica.name("acme/given", recipe("acme/a", "globex/a"))
    rights = {"keys": [key_hash("key")], "adapters": ["acme/*"], "manage": True}
    (tmp_path / "tenants.json").write_text(json.dumps({"acme": rights}))
    replica.service.tenants = TenantDirectory(str(tmp_path / "tenants.json"), 60)
    await replica.service.tenants.open()

    async def send(method, path, **body):
        return await replica.request(method, path, json=body or None, headers={"x-api-key": "key"})

    assert (await send("POST", "/adapters", name="acme/own", merged_adapters=recipe("acme/a"))).is_success
    assert (await send("GET", "/adapters/acme/own")).json()["merged_adapters"]["ids"] == ["acme/a"]
    refusal = await send("POST", "/adapters", name="acme/theft", src=Recipe.read(recipe("globex/a")).src)
    assert refusal.json()["message"] == str(UnknownAdapter("globex/a"))
    listing = await send("GET", "/adapters")
    assert "acme/given" in listing.text and "globex" not in listing.text
    with pytest.raises(Forbidden, match=r"^'acme/given' is a merge of adapters that this key may not call.$"):
        await replica.call("acme/given", tenant=ACME)


async def test_a_tenants_change_to_a_merge_names_none_of_others_parts(start):
    replica = await start("globex/secret")
    for name in ("acme/given", "acme/trial"):
        await replica.name(name, recipe("globex/secret"))
    other = Recipe.read(recipe("globex/secret", weight=2))
    await replica.admin.update("acme/given", other, preload=None, pin=None)
    await replica.admin.update("acme/trial", other, preload=None, pin=None, traffic=1)
    await replica.admin.unregister("globex/secret")
    for change in (
        lambda: replica.admin.update("acme/given", None, preload=True, pin=None, tenant=ACME),
        lambda: replica.admin.update("acme/trial", None, preload=None, pin=None, traffic=9, tenant=ACME),
        lambda: replica.admin.rollback("acme/given", tenant=ACME),
        lambda: replica.admin.promote("acme/trial", ACME),
    ):
        with pytest.raises(Forbidden) as refusal:
            await change()
        assert "globex" not in str(refusal.value)


async def test_another_recipe_with_the_current_digest_does_not_pass_for_no_change(start):
    replica = await start("a")
    held = Recipe.read(recipe(f"a@{replica.catalog.peek('a').current[:8]}", weight=2))
    await replica.name("mix", recipe("a", weight=2))
    await replica.update("a", "a2")
    with pytest.raises(Conflict, match="cannot share the traffic"):
        await replica.admin.update("mix", held, preload=None, pin=None, traffic=1)
    assert await replica.call("mix") == "2 a2"
    outcome = await replica.admin.update("mix", held, preload=None, pin=None)
    assert "no rollback" in outcome.warnings[0] and await replica.call("mix") == "2 a"


async def test_many_small_merges_do_not_push_out_anothers_large_one(start, monkeypatch):
    monkeypatch.setattr(merge_claims, "MOST_MERGES", 4)
    replica = await start("acme/a", "globex/a")
    disk = replica.adapters.tiers.disk
    with monkeypatch.context() as patched:
        patched.setattr(disk, "size_of", lambda _digest: 10 * SIZE)
        async with replica.merging(recipe("globex/a", weight=2), tenant=GLOBEX) as large:
            pass
    for weight in range(2, 10):
        await replica.merged(recipe("acme/a", weight=weight), tenant=ACME)
    assert large.version in disk and len(disk) == 2 + 4


async def test_an_update_pins_both_of_two_merges_that_have_come_to_differ(start):
    replica = await start("a", max_loras=3)
    held = recipe(f"a@{replica.catalog.peek('a').current[:8]}", weight=2)
    await replica.name("follows", recipe("a", weight=2), pin=True)
    await replica.name("held", held, pin=True)
    await replica.update("a", "a2")
    await replica.http("POST", "/adapters/follows/update", body={"merged_adapters": recipe("a", weight=2)})
    await until(lambda: sorted(replica.engine.pinned[0]) == ["2 a", "2 a2"])
