"""Switches on real Triton, with faults put between it and the operator's code."""

import asyncio

import pytest

from tests.e2e.cluster import admin_headers
from triton_lora.api.adapter import LoraAdapter
from triton_lora.controller.pools.store_session import StoreSession
from triton_lora.controller.replicas.replica import Replica
from triton_lora.decide.actions import ModelRef
from triton_lora.decide.observation import ReplicaView
from triton_lora.errors import Outage, Refusal
from triton_lora.sandbox.workloads import STORE_URI
from triton_lora.serving.alias import Alias
from triton_lora.store.model_store import ModelStore
from triton_lora.store.objects import AccessDenied
from triton_lora.triton.access import Key, TritonAccess
from triton_lora.triton.errors import NoAnswer, TritonError

# No LoraAdapter has this name, so the running operator leaves it alone.
NAME = "by-the-test"


def test_a_switch_counts_by_what_is_read_back_and_a_wrong_one_is_undone(cluster, monkeypatch):
    versions = [cluster.shared(), cluster.shared(1)]
    for version in versions:
        adapter = LoraAdapter.model_validate(cluster.serve("donor", version.uri))
    new, old = (ModelRef(e.builds[0].model, e, e.builds[0]) for e in adapter.status.history)
    host, models = cluster.hosts()[0], ModelStore(STORE_URI, cluster.state.s3)

    async def story():
        access = TritonAccess(keys=(Key(*admin_headers(cluster.state).popitem()),))
        replica = Replica(ReplicaView("pod", "pod/0", f"{host}:8001"), lambda *_: None, access)
        store, triton = StoreSession(STORE_URI, models, lambda: None), replica.triton
        infer, load_inline = triton.infer, triton.load_inline
        alias = Alias(replica, NAME, asyncio.Lock())
        await alias.switch(store, old)

        async def wrong_through_the_alias(model, tensors):
            return {k: -v if model == NAME else v for k, v in (await infer(model, tensors)).items()}

        triton.infer = wrong_through_the_alias
        with pytest.raises(Refusal, match="wrong answers"):
            await alias.switch(store, new)
        assert cluster.answers_as(NAME, versions[0], [host])
        triton.infer = infer

        def failing(error, lands):
            async def load(model, *arguments):
                if model != NAME or lands:
                    await load_inline(model, *arguments)
                if model == NAME:
                    raise error("Planted", "planted")

            return load

        triton.load_inline = failing(TritonError, lands=False)
        with pytest.raises(TritonError, match="did not switch"):
            await alias.switch(store, new)
        assert cluster.answers_as(NAME, versions[0], [host])

        triton.load_inline = failing(NoAnswer, lands=True)
        await alias.switch(store, new)
        assert cluster.answers_as(NAME, versions[1], [host])
        assert alias.state == "overdue"
        await triton.unload(NAME)

        def denied(*_):
            raise AccessDenied("StoreUnreachable", "read-only")

        monkeypatch.setattr(models, "publish", denied)
        with pytest.raises(Outage) as caught:
            await store.publish(new)
        assert (caught.value.reason, store.problem) == ("StoreNotWritable", None)
        store.close()
        await replica.close()

    asyncio.run(story())
