"""Runs actions on replicas in the background, so that a slow load holds up no reconcile."""

import asyncio
import logging
from collections import defaultdict
from functools import partial

from triton_lora.api.adapter import PARTS_ANNOTATION, LoraAdapter
from triton_lora.controller import metrics
from triton_lora.controller.pools.store_session import StoreSession
from triton_lora.controller.replicas.repair import repairing
from triton_lora.controller.replicas.replica import Replica
from triton_lora.controller.runtime.queue import Key, WorkQueue, key_of
from triton_lora.controller.status import StatusWriter
from triton_lora.decide.actions import MakeUnready, ReplicaAction, Stage, Switch, Unload, Withdraw
from triton_lora.decide.observation import ActionResult, Blame
from triton_lora.decide.rollout.load_errors import blame_for, is_for_lack_of_store
from triton_lora.decide.state import failure_of
from triton_lora.errors import TritonLoraError
from triton_lora.serving.alias import Alias
from triton_lora.serving.models import StaleModel
from triton_lora.serving.verification import stage
from triton_lora.tasks import spawn
from triton_lora.verification.probes import Verdict

log = logging.getLogger(__name__)

# A failed unload has no budget in status, so this keeps it from spinning.
_UNLOAD_PAUSE_SECONDS = 5.0


class Actions:
    def __init__(self, queue: WorkQueue, writer: StatusWriter) -> None:
        self._queue = queue
        self._writer = writer
        self._results: defaultdict[Key, list[ActionResult]] = defaultdict(list)
        """Kept here, since they must outlast a replica that the action has crashed."""

    def results(self, key: Key) -> tuple[ActionResult, ...]:
        return tuple(self._results.get(key, ()))

    def acknowledge(self, key: Key, count: int | None = None) -> None:
        """Drops the oldest results, or all, once status holds them."""
        del self._results[key][:count]
        if not self._results[key]:
            del self._results[key]

    def start(
        self,
        adapter: LoraAdapter,
        replica: Replica,
        store: StoreSession | None,
        action: ReplicaAction,
    ) -> None:
        """Without a store, it starts only what takes traffic from a failed revision."""
        is_retreat = isinstance(action, Withdraw) or (
            isinstance(action, Switch) and action.has_served
        )
        if store is None and not is_retreat:
            return
        key, activity = key_of(adapter), replica.activity[adapter.name]
        moves_alias = isinstance(action, Switch | Withdraw)

        async def run() -> None:
            result = await self._attempt(adapter, replica, store, action)
            activity.record(result)
            self._results[key].append(result)
            try:
                await replica.refresh(switched=adapter.name if moves_alias else None)
            finally:
                del activity.running[task]

        task = spawn(run())
        activity.running[task] = action
        self._queue.nudge_after(key, task)

    async def _attempt(
        self,
        adapter: LoraAdapter,
        replica: Replica,
        store: StoreSession | None,
        action: ReplicaAction,
    ) -> ActionResult:
        parts = adapter.metadata.annotations.get(PARTS_ANNOTATION)
        lock = replica.activity[adapter.name].alias_lock
        alias, failure = Alias(replica, adapter.name, lock, parts), None
        blame: Blame = "unclear"
        try:
            with metrics.replica_action(action):
                reason, message = await self._perform(adapter, replica, store, alias, action)
            self._writer.event(adapter, reason, message)
        except StaleModel:
            blame = "stale"
        except Exception as unexplained:
            error = _explained(unexplained)
            failure, blame = failure_of(error), blame_for(error)
            if isinstance(action, Stage | Switch):
                self._writer.event(adapter, error.reason, error.message, warning=True)
            else:
                log.warning("%s: cannot unload %s: %s", key_of(adapter), action.model, error)
                await asyncio.sleep(_UNLOAD_PAUSE_SECONDS)
        return ActionResult(action, replica.pod.incarnation, failure, blame, alias.state)

    async def _perform(
        self,
        adapter: LoraAdapter,
        replica: Replica,
        store: StoreSession | None,
        alias: Alias,
        action: ReplicaAction,
    ) -> tuple[str, str]:
        """Returns the reason and the message of its Event."""
        pod, tell = action.pod, partial(self._writer.event, adapter, "StoreRepaired", warning=True)
        repaired = partial(repairing, has_sidecar=replica.sidecar is not None, tell=tell)
        match action:
            case Stage(model=model):
                assert store
                if replica.view().admitted and replica.loaded_models(adapter.name).alias is None:
                    await alias.drop_if_dormant()
                async with repaired(store, model):
                    finding = _finding(await stage(replica, store, model))
                return "Verified", f"{model.name} answers its probes on pod {pod}: {finding}."
            case Switch(model=model, has_served=has_served):
                event = "Switched", f"Pod {pod} answers with {model.name}."
                if store and not (model.build.lost or (has_served and store.problem)):
                    try:
                        async with repaired(store, model):
                            await alias.switch(store, model)
                        return event
                    except TritonLoraError as error:
                        if not (has_served and is_for_lack_of_store(error)):
                            raise
                await alias.switch_back(model)
                return event
            case Unload(model=retired):
                await replica.triton.unload(retired)
                return "Unloaded", f"{retired} has left pod {pod}."
            case Withdraw():
                await alias.withdraw()
                return "Withdrawn", f"Pod {pod} no longer answers to {adapter.name}."
            case MakeUnready(model=readiness_model):
                await replica.triton.unload(readiness_model)
                return (
                    "Unreadied",
                    f"Pod {pod} turns unready, since two revisions do not fit on it.",
                )


def _finding(verdict: Verdict) -> str:
    if verdict.conclusive:
        return f"the error is {verdict.error:.2%} of the adapter's effect"
    return "they fit, but the adapter's effect is too small to tell from rounding"


def _explained(error: Exception) -> TritonLoraError:
    if isinstance(error, TritonLoraError):
        return error
    log.error("An action failed unexpectedly", exc_info=error)
    return TritonLoraError("InternalError", f"{error!r}: see the operator's log.")
