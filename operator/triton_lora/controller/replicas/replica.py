"""One running Triton process, whose loaded models are polled once for all adapters."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import NamedTuple

from triton_lora.api.adapter import RESERVED_PREFIX
from triton_lora.api.conditions import Failure
from triton_lora.api.rollout import Counters, Traffic
from triton_lora.controller.pools.access import Access
from triton_lora.controller.replicas.control import Control
from triton_lora.controller.runtime.shared_reads import SharedReads
from triton_lora.decide.actions import ReplicaAction, Stage, Switch, Withdraw, model_name
from triton_lora.decide.observation import ActionResult, AliasState, LoadedModels, ReplicaView
from triton_lora.decide.pool import MISCONFIGURED
from triton_lora.decide.state import failure_of
from triton_lora.identity.names import (
    ENGINE_PREFIX,
    READINESS_MODEL,
    ROUTER,
    adapter_of,
    member_model,
)
from triton_lora.serving.engines import SharedEngines
from triton_lora.serving.server import PARALLEL_LOADS
from triton_lora.sidecar.client import Sidecar
from triton_lora.tasks import spawn
from triton_lora.triton.access import TritonAccess
from triton_lora.triton.client import Counts, Triton
from triton_lora.triton.config import alias_revision, alias_target, runs_on_cpu
from triton_lora.triton.errors import TritonError

# A read costs both sides in proportion to the models.
# The longest pause and a read's deadline together show a frozen replica within 10 s.
_POLL_SECONDS, _LONGEST_POLL_SECONDS = 2.0, 4.0
_MODELS_READ_PER_SECOND = 40
_RECONNECT_SECONDS = 0.2
_UNCALLED = Counts()


@dataclass
class Activity:
    """What this operator process does, and has done, for one adapter on this replica."""

    running: dict[asyncio.Task[None], ReplicaAction] = field(default_factory=dict)
    verified: set[tuple[str, str]] = field(default_factory=set)
    alias_state: AliasState = "unknown"
    switched_at: datetime | None = None
    alias_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def switch(self) -> Switch | Withdraw | None:
        """The running action that moves the alias."""
        return next((e for e in self.running.values() if isinstance(e, Switch | Withdraw)), None)

    def record(self, result: ActionResult) -> None:
        if isinstance(result.action, Stage) and result.succeeded:
            self.verified.add((result.action.model.name, result.action.model.revision.id))
        if result.alias_state:
            self.alias_state, self.switched_at = result.alias_state, datetime.now(UTC)


class _Route(NamedTuple):
    """Where a loaded name leads. A model that is not our alias has no target."""

    target: str | None = None
    revision: str | None = None


class Replica:
    def __init__(
        self,
        pod: ReplicaView,
        on_change: Callable[[set[str], str | None], None],
        access: TritonAccess | None = None,
    ) -> None:
        """`on_change` gets the adapters concerned, and the pod if its own state has changed."""
        assert pod.address
        self.triton = Triton(pod.address, access)
        self.sidecar: Sidecar | None = None
        self.engines = SharedEngines(self)
        self.load_slots = asyncio.Semaphore(PARALLEL_LOADS)
        self.activity: defaultdict[str, Activity] = defaultdict(Activity)
        self.abandoned: dict[str, set[str]] = {}
        """By adapter, the revisions whose loads we no longer wait for. Triton goes on with them."""
        self.admission: asyncio.Task[None] | None = None
        """The load of the readiness model."""
        self._on_change = on_change
        self._reads = SharedReads[None]()
        self._pending_unloads: dict[Callable[[], Awaitable[object]], str] = {}
        self._switched: set[str] = set()
        """The aliases that we have switched and not yet read back."""
        self._problem: Failure | None = Failure(
            reason="ReplicaUnreachable", message="It has not answered yet."
        )
        self._was_read = asyncio.Event()
        self._counts: dict[str, Counts] = {}
        self._called_at: dict[str, datetime] = {}
        self._read_at: datetime | None = None
        self._loaded: frozenset[str] = frozenset()
        self._public: set[str] = set()
        self._revisions: dict[str, set[str]] = {}
        self._aliases: dict[str, _Route] = {}
        self._on_cpu: bool | None = None
        self._control = Control(self)
        self.follow(pod)
        self._poller = spawn(self._poll())

    @property
    def name(self) -> str:
        return self.pod.pod

    @property
    def has_control(self) -> bool:
        return self.sidecar is None or self._control.is_taken

    @property
    def aliases(self) -> set[str]:
        return {name for name, route in self._aliases.items() if route.target}

    async def close(self) -> None:
        self._poller.cancel()
        self._control.release()
        if self.admission:
            self.admission.cancel()
        for adapter in list(self.activity):
            self.abandon(adapter)
        self.engines.close()
        if self.sidecar:
            await self.sidecar.close()
        await self.triton.close()

    def use(self, access: Access, on_rejected: Callable[[], None]) -> None:
        """Takes up new keys and sidecar settings from the pool's spec and Secrets."""
        assert self.pod.address
        self.triton.use(access.triton)
        if access.sidecar is None:
            self.sidecar = None
        elif self.sidecar:
            self.sidecar.link = access.sidecar
        else:
            host = self.pod.address.rpartition(":")[0]
            self.sidecar = Sidecar(host, self.pod.pod, self.pod.uid, access.sidecar, on_rejected)
            self.engines.wake()

    def abandon(self, adapter: str) -> None:
        for task, action in self.activity.pop(adapter, Activity()).running.items():
            task.cancel()
            if adapter_of(model := model_name(action)) == adapter:
                self.abandoned.setdefault(adapter, set()).add(model)

    def unload_later(self, adapter: str, unload: Callable[[], Awaitable[object]]) -> None:
        """The replica counts as not answering until this has succeeded, or is cancelled."""
        self._pending_unloads[unload] = adapter

    def cancel_unloads(self, adapter: str) -> None:
        self._pending_unloads = {
            unload: name for unload, name in self._pending_unloads.items() if name != adapter
        }

    async def first_read(self) -> None:
        await self._was_read.wait()

    def follow(self, pod: ReplicaView) -> None:
        self.pod = pod
        self._view = replace(
            pod,
            problem=self._problem,
            admitted=READINESS_MODEL in self._loaded,
            filling=not (self._problem or READINESS_MODEL in self._loaded or self.has_control),
            serves=self._loaded,
            on_cpu=bool(self._on_cpu),
        )

    def view(self) -> ReplicaView:
        return self._view

    def knows(self, adapter: str) -> bool:
        return adapter in self._aliases or adapter in self._revisions or adapter in self.activity

    def loaded_models(self, adapter: str) -> LoadedModels:
        activity = self.activity.get(adapter) or Activity()
        route, switch = self._aliases.get(adapter, _Route()), activity.switch
        state = "withdrawing" if isinstance(switch, Withdraw) else activity.alias_state
        return LoadedModels(
            alias=route.target,
            alias_revision=route.revision,
            alias_state="foreign" if adapter in self._aliases and not route.target else state,
            switching_to=model_name(switch) if switch else None,
            switched_at=activity.switched_at,
            loaded=frozenset(self._revisions.get(adapter, ())),
            verified=frozenset(each for each in activity.verified if each[0] in self._loaded),
            busy=frozenset(map(model_name, activity.running.values())),
            counters=self._counters(adapter, route.target),
            called_at=self._called_at.get(adapter),
            read_at=self._read_at,
        )

    def _counters(self, adapter: str, target: str | None) -> Counters:
        def traffic(model: str | None) -> Traffic:
            succeeded, failed, nanoseconds = self._counts.get(model or "", _UNCALLED)
            return Traffic(succeeded=succeeded, failed=failed, microseconds=nanoseconds // 1000)

        revision = traffic(target)
        return Counters(front=traffic(adapter), reached=revision.requests, revision=revision)

    async def refresh(self, switched: str | None = None) -> None:
        """Reads Triton again. Reads run in turn, so an older one never overwrites a newer."""
        if switched:
            self._switched.add(switched)
        await self._reads.read(None, self._refresh)

    async def _refresh(self) -> None:
        loaded, switched = self._loaded, set(self._switched)
        # Control counts only from a read that shows all that the sidecar has done.
        changed, earlier, is_granted = set[str](), self._view, self._control.is_granted
        try:
            changed = await self._read(switched)
            self._problem = None
        except TritonError as error:
            self._note_problem(error)
        self._switched -= switched
        self._control.follow(not (self._problem or READINESS_MODEL in self._loaded), is_granted)
        self.follow(self.pod)
        self._was_read.set()
        lost_engine = any(name.startswith(ENGINE_PREFIX) for name in loaded - self._loaded)
        if _summary(earlier) != _summary(self._view) or lost_engine:
            self._on_change(changed, self.name)
        elif changed:
            self._on_change(changed, None)

    def _note_problem(self, error: TritonError) -> None:
        failure = failure_of(error)
        if error.reason not in MISCONFIGURED:
            message = f"Triton does not answer at {self.pod.address}: {failure.message}."
            failure = Failure(reason="ReplicaUnreachable", message=message)
        # gRPC words one outage in many ways, and each new wording would be a status write.
        same = self._problem and self._problem.reason == failure.reason
        if not (same and self._was_read.is_set()):
            self._problem = failure

    async def _poll(self) -> None:
        while True:
            await self.refresh()
            absent = self._problem and self._problem.reason == "ReplicaUnreachable"
            await asyncio.sleep(_RECONNECT_SECONDS if absent else poll_seconds(len(self._loaded)))

    async def _read(self, switched: set[str]) -> set[str]:
        # Read first, so that a frozen Triton blocks this call and not a cancellable unload.
        counts = await self.triton.request_counts()
        while unload := next(iter(self._pending_unloads), None):
            await unload()
            self._pending_unloads.pop(unload, None)
            counts = await self.triton.request_counts()
        now = datetime.now(UTC)
        if self._problem:
            await self.triton.check_control()

        # Only changes are processed, since a replica can hold hundreds of models.
        arrived, left = counts.keys() - self._loaded, self._loaded - counts.keys()
        public = self._public - left | set(filter(_is_public, arrived))
        if not self._view.admitted:
            # The sidecar may have replaced a revision between two reads.
            switched = switched | {e for e in map(adapter_of, arrived) if e not in self.activity}
        aliases = await self._read_aliases(public, counts, switched)
        await self._find_device(arrived)

        changed = {adapter_of(name) for name in arrived | left}
        changed |= {name for name, _ in self._aliases.items() ^ aliases.items()}
        for name in left:
            if activity := self.activity.get(adapter_of(name)):
                activity.verified = {each for each in activity.verified if each[0] != name}
        # A client may call the revision by its own name.
        still = (
            name
            for name, route in aliases.items()
            if all(counts.get(e) == self._counts.get(e) for e in (name, route.target or name))
        )
        last_calls = {name: self._called_at.get(name, now) for name in still}
        if self._read_at is None or arrived or left:
            self.engines.wake()
        if counts.get(ROUTER, _UNCALLED).failed > self._counts.get(ROUTER, _UNCALLED).failed:
            self.engines.suspect_router()
        self.engines.check_engines(counts.keys())
        self._called_at, self._read_at = dict.fromkeys(aliases, now) | last_calls, now
        self._counts, self._aliases, self._loaded = counts, aliases, frozenset(counts)
        self._public = public
        for name in arrived | left:
            if (adapter := adapter_of(name)) != name:
                revisions = self._revisions.pop(adapter, set()) ^ {name}
                if revisions:
                    self._revisions[adapter] = revisions
        return changed

    async def _find_device(self, models: set[str]) -> None:
        """Finds out whether Triton has fallen back to the CPU, which it does without an error."""
        for name in models if self.pod.asks_for_gpu else ():
            is_ours = adapter_of(name) != name or name == member_model("factors", name)
            if self._on_cpu is None and is_ours:
                self._on_cpu = runs_on_cpu(await self.triton.config(name) or {})

    async def _read_aliases(
        self, public: set[str], counts: dict[str, Counts], switched: set[str]
    ) -> dict[str, _Route]:
        aliases = dict(self._aliases)
        for name in public | aliases.keys():
            if name in self.activity and self.activity[name].switch and name not in switched:
                continue
            if name not in counts:
                del aliases[name]
                continue
            # An alias's request count starts again when anyone reloads it.
            reloaded = counts[name] < self._counts.get(name, _UNCALLED)
            if name not in aliases or name in switched or reloaded or self._problem:
                if config := await self.triton.config(name):
                    aliases[name] = _Route(alias_target(config), alias_revision(config))
                else:
                    aliases.pop(name, None)
        return aliases


def _summary(view: ReplicaView) -> tuple[object, ...]:
    """Returns what concerns every adapter."""
    return view.problem, view.admitted, view.on_cpu, view.filling


def poll_seconds(models: int) -> float:
    return min(max(_POLL_SECONDS, models / _MODELS_READ_PER_SECOND), _LONGEST_POLL_SECONDS)


def _is_public(model: str) -> bool:
    """Whether an adapter could have this name: it is an alias, or someone else's model."""
    return adapter_of(model) == model and not model.startswith(RESERVED_PREFIX)
