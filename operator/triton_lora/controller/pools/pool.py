"""Each pool's replicas and store connection, shared by all reconciles."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from triton_lora.api.adapter import RESERVED_PREFIX, AdapterStatus, LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.conditions import Failure
from triton_lora.api.model import Json
from triton_lora.api.pool import PendingDeletion, StoreSpec, TritonPool
from triton_lora.backends.registry import Defaults
from triton_lora.controller.pools.access import Access, read_access
from triton_lora.controller.pools.deletions import Deletions, adapter_in
from triton_lora.controller.pools.ownership import PoolOwnership
from triton_lora.controller.pools.reservations import PoolReservations
from triton_lora.controller.pools.secrets import SecretVersions
from triton_lora.controller.pools.store_session import StoreSession
from triton_lora.controller.record.fallback import Fallback
from triton_lora.controller.record.histories import Histories
from triton_lora.controller.record.recorder import Recorder
from triton_lora.controller.replicas.replica import Replica
from triton_lora.controller.runtime.queue import RESYNC_SECONDS, Key, WorkQueue
from triton_lora.controller.status import StatusWriter
from triton_lora.decide.build.targets import present_targets, urgent_targets
from triton_lora.decide.credentials import secrets_of
from triton_lora.decide.observation import PoolView, ReplicaView
from triton_lora.decide.ownership import STORE_TAKEN, is_selected, place_of, pod_owner
from triton_lora.decide.pool import PoolFacts, needs_adapters, serves_nothing
from triton_lora.decide.replicas import is_replica, read_pod
from triton_lora.decide.state import failure_of
from triton_lora.errors import Outage, Refusal, TritonLoraError
from triton_lora.kube.client import NODES, PODS, Kind, Kube
from triton_lora.store.credentials import connection_for
from triton_lora.store.gc.cleaner import Cleaner
from triton_lora.store.model_store import ModelStore
from triton_lora.store.s3 import Connection

# How often the histories are listed, in case one has expired.
_HISTORIES_SECONDS = 3600.0


class Pool:
    def __init__(
        self,
        resource: TritonPool,
        kube: Kube,
        queue: WorkQueue,
        writer: StatusWriter,
        ownership: PoolOwnership,
        defaults: Defaults,
    ) -> None:
        self.resource = resource
        self.key = Key(resource.kind, resource.namespace, resource.name)
        self.replicas: dict[str, Replica] = {}
        self.access = Access()
        self.served: set[str] = set()
        """The names of the adapters that have served."""
        self.has_rival = False
        """Another pool of the namespace holds its store. This is known while the store is down."""
        self.own_pods: dict[Key, frozenset[str]] = {}
        """For each adapter that only a few pods concern, those pods."""
        self._targets: object = None
        self.reservations = PoolReservations(self._wake_adapter)
        self.cleaner = Cleaner(
            kube, writer.event, ownership.owner_record, self, lambda: queue.wake(self.key)
        )
        self.recorder = Recorder(self, defaults, Fallback(kube, resource.namespace))
        self.histories = Histories(resource.namespace, lambda: self.store)
        self.deletions = Deletions(self, lambda: queue.wake(self.key))
        self._record_due = self._histories_due = 0.0
        self._audited: object = None
        self._secrets = SecretVersions(kube, resource.namespace)
        self._kube = kube
        self._queue = queue
        self._ownership = ownership
        self._session: StoreSession | None = None
        self._taken: dict[str, str] = {}
        self._unselected: list[str] = []
        self._pods: dict[str, ReplicaView] = {}
        self._terminating: list[ReplicaView] = []
        self._node_labels: dict[str, dict[str, str]] = {}
        self._opened_with: tuple[str, StoreSpec, Connection] | None = None
        self._opening_problem: Failure | None = None
        self._selector_problem: Failure | None = None

    @property
    def store(self) -> StoreSession | None:
        """Returns None also if another pool owns the store, so that no action uses it."""
        problem = self._session and self._session.problem
        return None if problem and problem.reason == STORE_TAKEN else self._session

    @property
    def usable_store(self) -> StoreSession | None:
        return None if self.view().store_problem else self.store

    def view(self) -> PoolView:
        return PoolView(
            self.resource,
            [
                self.replicas[name].view() if name in self.replicas else pod
                for name, pod in sorted(self._pods.items())
            ],
            self._opening_problem
            or (self._session.problem if self._session else None)
            or self.access.problem,
            self._selector_problem,
            self._terminating,
        )

    def facts(self) -> PoolFacts:
        store = self._ownership.of(self.resource).store
        return PoolFacts(self._taken, store, self.cleaner.status, self._unselected, self.served)

    async def secret_versions(self, base: BaseModel) -> str:
        return await self._secrets.of(secrets_of(base, self.resource.spec))

    def adapter_changed(self) -> None:
        self.cleaner.wake()
        if needs_adapters(view := self.view()) or serves_nothing(view, self.served):
            self._queue.wake(self.key)

    def has_loaded(self, adapter: str) -> bool:
        return any(adapter in each.view().serves for each in self.replicas.values())

    def awaits_pins(self, base: BaseModel) -> bool:
        is_blank = base.spec.pool == self.key.name and not base.status.snapshots
        return is_blank and self.recorder.is_started and not self.histories.has_compared(base)

    async def record(self, adapter: LoraAdapter, status: AdapterStatus) -> None:
        (self.served.add if status.history else self.served.discard)(adapter.name)
        await self.recorder.put(adapter, status)
        await self.histories.put_adapter(adapter, status)

    async def adapter_deleted(self, adapter: LoraAdapter) -> bool:
        """Tells the store. Returns False if that is left for later."""
        await self.histories.adapter_deleted(adapter)
        await self.cleaner.adapter_deleted(adapter)
        return self._is_recorded(adapter.name, adapter.metadata.uid)

    def pending_deletions(self) -> list[PendingDeletion]:
        return self.deletions.pending(lambda note: self._is_recorded(note.adapter, note.uid))

    async def resume(self, adapters: Sequence[LoraAdapter]) -> None:
        """Takes up what an earlier process has left in the pool's and its adapters' status."""
        self.reservations.restore(e for e in adapters if e.status.pool == self.key.name)
        notes = self.resource.status.deletions or ()
        self.served = {each.name for each in adapters if each.status.history}
        self.deletions.restore(notes, self.served)
        await self.keep_record(adapters)
        self._count_loaded(self.replicas.values())
        for note in (each for each in notes if each.unrecorded):
            adapter = adapter_in(note, self.key.namespace)
            await self.cleaner.adapter_deleted(adapter)
            if not any(each.name == note.adapter and each.status.revisions for each in adapters):
                await self.histories.adapter_deleted(adapter)
        if notes:
            await asyncio.gather(*(each.refresh() for each in self.replicas.values()))

    async def keep_record(self, adapters: Sequence[LoraAdapter] | None = None) -> None:
        """Starts or stops the record, which only the owner of a store may write, and checks it."""
        # Without the store's Secret, the sidecars and the fallback still hear of a deletion.
        if (store := self.store) is None and (self._session or self.has_rival):
            if self._session and self.recorder.is_started:
                self.recorder.stop()
            return
        if not self.recorder.is_started:
            try:
                installation = (await self._ownership.owner_record(self.resource)).installation
            except Outage:
                # The store's condition names it.
                return
            if adapters is None:
                adapters = await adapters_of(self._kube, self.resource)
            self.recorder.start(installation, adapters)
            self.histories.start(installation)
        self.recorder.follow_pool()
        if store is None:
            return
        state, now = (store, store.problem, store.losses), time.monotonic()
        is_changed, self._audited = state != self._audited, state
        if not store.problem and (is_changed or now > self._record_due):
            self.recorder.check_store()
            self._record_due = now + RESYNC_SECONDS
        if not store.problem and (is_changed or now > self._histories_due):
            self._histories_due = 0.0
            with suppress(Outage):
                if await self.histories.check_store():
                    self._queue.wake_dependents(self.key)
                self._histories_due = now + _HISTORIES_SECONDS

    async def sync(self, resource: TritonPool) -> None:
        pods = self._pods
        before = (self.resource.spec, pods.keys(), self._terminating, self._opening_problem)
        access = await read_access(self._kube, resource, self.access)
        retried = resource.retry_token != self.resource.retry_token
        # The store first, so that no reconcile uses a new address before this pool owns it.
        await self._sync_store(resource)
        self.resource = resource
        if await self._secrets.refresh() or access != self.access:
            self.access = access
            self._queue.wake_dependents(self.key)
        if retried:
            self.cleaner.look_again()
        await self._sync_replicas()
        if before != (resource.spec, self._pods.keys(), self._terminating, self._opening_problem):
            self._wake_for(None)
        elif changed := {name for name, pod in pods.items() if pod != self._pods[name]}:
            self._wake_for(changed)

    async def close(self, has_heir: bool) -> None:
        if not has_heir:
            await self.recorder.withdraw()
        await self.cleaner.close()
        self.recorder.close()
        self.histories.close()
        self._ownership.forget(self.resource)
        self._close_session()
        replicas, self.replicas, self._pods = self.replicas, {}, {}
        await asyncio.gather(*(replica.close() for replica in replicas.values()))

    def _is_recorded(self, name: str, uid: str) -> bool:
        is_settled = all(each.metadata.uid != uid for each in self.cleaner.unsettled())
        return is_settled and self.histories.is_written(name) and self.recorder.is_written(name)

    def _count_loaded(self, replicas: Iterable[Replica]) -> None:
        """Reserves what sidecars have loaded, before any other adapter can take that memory."""
        for replica in replicas:
            if not replica.view().filling:
                for name, reservation in self.recorder.loaded_on(replica):
                    self.reservations.include(name, replica.name, reservation)

    def _wake_for(self, pods: set[str] | None) -> None:
        """Wakes what a change of these pods concerns. None stands for a change of the pool."""
        view = self.view()
        before, self._targets = self._targets, (present_targets(view), urgent_targets(view))
        unconcerned = set[Key]()
        if pods and before == self._targets:
            unconcerned = {key for key, own in self.own_pods.items() if own.isdisjoint(pods)}
        self._queue.wake_dependents(self.key, but=unconcerned)
        self.cleaner.wake()

    def _store_changed(self) -> None:
        self._queue.wake(self.key)
        self._wake_for(None)

    def _replica_changed(self, adapters: set[str], pod: str | None) -> None:
        if pod:
            self._count_loaded(each for each in self.replicas.values() if each.name == pod)
            self._queue.wake(self.key)
            self._wake_for({pod})
        else:
            self.adapter_changed()
        for name in adapters:
            # A trial alias comes and goes with every switch, and is no adapter.
            if not name.startswith(RESERVED_PREFIX):
                self._queue.nudge(Key(LoraAdapter.kind, self.key.namespace, name))

    def _wake_adapter(self, name: str) -> None:
        self._queue.wake(Key(LoraAdapter.kind, self.key.namespace, name))

    async def _sync_replicas(self) -> None:
        spec = self.resource.spec
        try:
            found = await self._kube.list(PODS, self.key.namespace, spec.selector.query())
            self._selector_problem = None
        except Refusal as refusal:
            found, self._selector_problem = [], failure_of(refusal)
        found = await self._own_pods(found, await self._left_out(found))
        pods = list(filter(is_replica, found))
        self._node_labels = await self._labels_of_nodes(pods, spec.targets.gpu_label)
        views = [read_pod(pod, spec, self._node_labels[pod["metadata"]["uid"]]) for pod in pods]
        # One object for equal targets, so that a decision works each out once.
        targets = {view.target: view.target for view in views}
        views = [replace(view, target=targets[view.target]) for view in views]
        if len(self._unselected) < len(views):
            views = [replace(e, evacuating=True) if e.pod in self._unselected else e for e in views]
        deleted = (read_pod(p, spec, {}) for p in found if "deletionTimestamp" in p["metadata"])
        self._terminating = [view for view in deleted if view.address]

        former, self.replicas = self.replicas, {}
        self._pods = {view.pod: view for view in views}
        for view in views:
            known = former.get(view.pod)
            if known and (known.pod.incarnation, known.pod.address) == (
                view.incarnation,
                view.address,
            ):
                known.follow(view)
                self.replicas[view.pod] = former.pop(view.pod)
            elif view.address:
                self.replicas[view.pod] = Replica(view, self._replica_changed, self.access.triton)
                self.deletions.remind([self.replicas[view.pod]])
        for pod in pods:
            if replica := self.replicas.get(pod["metadata"]["name"]):
                replica.use(self.access.to(pod), lambda: self._queue.wake(self.key))
        await asyncio.gather(*(replica.close() for replica in former.values()))

    async def _left_out(self, selected: Sequence[Json]) -> list[Json]:
        """Returns the pool's pods that the selector has lost, while its own cannot replace them."""
        names = {pod["metadata"]["name"] for pod in selected}
        held = sorted(self._ownership.of(self.resource).pods - names)
        known = (self.replicas.get(pod["metadata"]["name"]) for pod in filter(is_replica, selected))
        if held and (ready := [each for each in known if each and each.view().admitted]):
            # A placed adapter has to move first.
            covered = set[str]().union(*(each.aliases for each in ready))
            held = [e for e in held if e in self.replicas and self.replicas[e].aliases - covered]
        pods = [await self._kube.get(PODS, self.key.namespace, name) for name in held]
        return [pod for pod in pods if pod]

    async def _own_pods(self, found: Sequence[Json], left_out: Sequence[Json]) -> list[Json]:
        """Returns the pods that no other pool owns. The operator leaves the rest alone."""
        neighbours = await self._ownership.others(self.resource, self.key.namespace)
        self.has_rival = any(each.store == place_of(self.resource) for each in neighbours)
        kept = [e for e in left_out if not is_selected(e["metadata"].get("labels", {}), neighbours)]
        self._unselected = [pod["metadata"]["name"] for pod in filter(is_replica, kept)]
        me, taken = self._ownership.of(self.resource), {}
        for pod in found:
            metadata = pod["metadata"]
            name, terminating = metadata["name"], "deletionTimestamp" in metadata
            # A conflict lasts until the pod is gone, so that its replacement goes to the same pool.
            if is_replica(pod) or (terminating and name in me.lost_pods):
                owner = pod_owner(name, metadata.get("labels", {}), me, neighbours)
                if owner is not me:
                    taken[name] = owner.pool.name
        own = [pod for pod in found if pod["metadata"]["name"] not in taken] + kept
        held = (pod["metadata"]["name"] for pod in own if is_replica(pod))
        self._ownership.note_pods(self.resource, held, taken)
        self._taken = taken
        return own

    async def _labels_of_nodes(self, pods: list[Json], gpu_label: str) -> dict[str, dict[str, str]]:
        """Returns them by pod uid. They are read until they name a GPU, which can happen late."""
        labels, nodes = {}, dict[str, Json | None]()
        for pod in pods:
            uid, name = pod["metadata"]["uid"], pod["spec"].get("nodeName")
            labels[uid] = self._node_labels.get(uid, {})
            if name and not labels[uid].get(gpu_label):
                if name not in nodes:
                    nodes[name] = await self._kube.get(NODES, None, name)
                node = nodes[name]
                labels[uid] = node["metadata"].get("labels", {}) if node else {}
        return labels

    async def _sync_store(self, resource: TritonPool) -> None:
        spec = resource.spec.store
        try:
            connection = await connection_for(self._kube, resource.namespace, spec)
        except Refusal as refusal:
            self._opening_problem = failure_of(refusal)
            self._close_session()
            return
        if (opening := (resource.metadata.uid, spec, connection)) != self._opened_with:
            self._close_session()
            try:
                store = await asyncio.to_thread(ModelStore, spec.uri, connection)
            except ValueError as error:
                message = f"{error}. Correct spec.store.endpoint, or its region."
                self._opening_problem = Failure(reason="InvalidEndpoint", message=message)
                return
            acquire = partial(self._ownership.acquire_store, resource)
            session = StoreSession(spec.uri, store, self._store_changed, acquire)
            with suppress(TritonLoraError):
                await session.check()
            self._session, self._opened_with = session, opening
            self._queue.wake_dependents(self.key)
            self.cleaner.look_again()
        self._opening_problem = None

    def _close_session(self) -> None:
        """Stops the session's health checks. It stays in use until the next one is open."""
        self._opened_with = None
        if self._session:
            self._session.close()


async def adapters_of(kube: Kube, pool: TritonPool) -> list[LoraAdapter]:
    """Returns the pool's adapters, and those that are about to follow it to its new name."""
    return [
        LoraAdapter.model_validate(each)
        async for page in kube.pages(Kind.of(LoraAdapter), pool.namespace)
        for each in page
        if (status := each.get("status", {})).get("pool") == pool.name
        or status.get("store") == place_of(pool).uri
    ]
