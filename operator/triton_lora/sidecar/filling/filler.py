"""Watches the pod's Triton, and fills it when it is empty. Then the operator takes over.

Only one of the two acts on an unready Triton at a time. The sidecar goes first. The operator gets
a hold, which lapses if it dies. A Triton that is ready is the operator's alone.
"""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Literal

from triton_lora.api.addresses import host_port
from triton_lora.decide.state import some
from triton_lora.errors import Refusal, TritonLoraError
from triton_lora.identity.names import READINESS_MODEL
from triton_lora.record.filling import guesses, plan_fill
from triton_lora.serving.models import StaleModel
from triton_lora.sidecar.filling.attempt import Attempt, Memory, TakenOver
from triton_lora.sidecar.filling.models import is_kept, kept_model
from triton_lora.sidecar.filling.record_copy import RecordCopy
from triton_lora.sidecar.filling.surroundings import Surroundings
from triton_lora.sidecar.filling.warnings import Warnings
from triton_lora.sidecar.protocol import HOLD_SECONDS, RecordUpdate
from triton_lora.sidecar.repository import is_ours
from triton_lora.triton.client import Triton
from triton_lora.triton.config import READINESS_FILES, readiness_config
from triton_lora.triton.errors import is_disconnection

log = logging.getLogger(__name__)

# It exists from when Triton was seen empty until it is ready. Without it, an unready Triton is one
# that the operator has taken out of the traffic.
_EMPTIED = "emptied"
_Finding = Literal["absent", "ready", "unready"]
_PAUSES: dict[_Finding, float] = {"absent": 0.2, "ready": 1.0, "unready": 2.0}
_LOOKS_FOR_TRITON = 15
_KEEP_RETRY_SECONDS = 30.0


class Filler:
    def __init__(self, pod: Surroundings) -> None:
        self._pod = pod
        self._copy = RecordCopy(pod)
        self._memory = Memory()
        self._triton: Triton | None = None
        self._look: asyncio.Task[_Finding] | None = None
        self._held_until = 0.0
        self._waiting = 0
        """The operator's requests that wait for the end of an attempt."""
        self._report = Warnings(log)
        self._changed, self._all_kept = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        keeping = asyncio.create_task(self._keep_models())
        try:
            while True:
                await asyncio.wait([look := self._begin_look()])
                await asyncio.sleep(_PAUSES["unready" if look.cancelled() else look.result()])
        finally:
            for task in filter(None, (keeping, self._look)):
                task.cancel()
            if self._triton:
                await self._triton.close()

    def folders_changed(self) -> None:
        self._all_kept.clear()
        self._changed.set()

    async def update_record(self, update: RecordUpdate) -> int | None:
        await self._copy.update(update)
        self.folders_changed()
        # So that the store may fail as soon as the adapter is Ready.
        with suppress(TimeoutError):
            await asyncio.wait_for(self._all_kept.wait(), 1)
        return self._copy.record.version if self._copy.record else None

    async def hand_over(self, at_once: bool, patience: float) -> bool:
        """Returns False if an attempt still runs after `patience` seconds."""
        if at_once:
            self._held_until = time.monotonic() + HOLD_SECONDS
            if self._look and self._look.cancel():
                await asyncio.wait([self._look])
            return True
        self._waiting += 1
        try:
            async with asyncio.timeout(patience):
                # The operator may have reached a new Triton a moment before we do.
                for _ in range(_LOOKS_FOR_TRITON):
                    await asyncio.wait([look := self._begin_look()])
                    if look.cancelled() or look.result() != "absent":
                        break
                    await asyncio.sleep(_PAUSES["absent"])
        except TimeoutError:
            return False
        finally:
            self._waiting -= 1
        if look.cancelled() or look.result() != "ready":
            self._held_until = time.monotonic() + HOLD_SECONDS
        return True

    def _begin_look(self) -> asyncio.Task[_Finding]:
        if self._look is None or self._look.done():
            self._look = asyncio.create_task(self._look_safely())
        return self._look

    async def _look_safely(self) -> _Finding:
        try:
            return await self._look_at_triton()
        except TakenOver:
            return "ready"
        except TritonLoraError as error:
            if is_disconnection(error):
                self._memory.triton_restarted()
                # An operator that is alive renews its hold, and one that is dead must not delay us.
                self._held_until = 0.0
                if error.reason != "TlsFailed":
                    return "absent"
            self._report(f"Cannot fill Triton, which is left to the operator: {error}")
        except Exception:
            log.exception("Filling Triton failed unexpectedly")
        return "unready"

    async def _look_at_triton(self) -> _Finding:
        if self._copy.record is None:
            await self._copy.read_store()
        if (triton := await self._connect()) is None:
            return "unready"
        notes = self._pod.notes
        if await triton.is_loaded(READINESS_MODEL):
            notes.drop_note(_EMPTIED)
            self._held_until = 0.0
            return "ready"
        if not notes.has_note(_EMPTIED):
            if any(map(is_ours, await triton.request_counts())):
                return "unready"
            notes.write_note(_EMPTIED, b"")
        if time.monotonic() < self._held_until:
            return "unready"
        if missing := await self._fill(triton):
            name, cause = next(iter(missing.items()))
            self._report(f"The pod stays unready without {some(list(missing))}. {name}: {cause}.")
            return "unready"
        await triton.load_inline(
            READINESS_MODEL, readiness_config(READINESS_MODEL), READINESS_FILES
        )
        notes.drop_note(_EMPTIED)
        self._report.clear()
        log.info("Triton has every adapter of the record, and may take traffic.")
        return "ready"

    async def _fill(self, triton: Triton) -> dict[str, str]:
        await self._copy.read_store()
        assert self._copy.record
        pod, record = self._pod, self._copy.record
        if record.head.withdrawn:
            return {"any adapter": "its TritonPool was deleted"}
        # A Triton in another control mode, or with another key, fails here and not at each load.
        await triton.check_control()
        missing = {"any adapter": "the record names no pod, so this pod's GPU type is unknown"}
        for guess in guesses(record.head, pod.uid, pod.node):
            attempt = Attempt(pod, guess, triton, self._copy, self._memory, self._is_awaited)
            if not (missing := await attempt.run()) or not attempt.is_refused:
                break
        return missing

    def _is_awaited(self) -> bool:
        return self._waiting > 0

    async def _connect(self) -> Triton | None:
        if (record := self._copy.record) is None:
            return None
        spec = record.head.spec
        address = host_port(self._pod.host, spec.grpc_port)
        access, former = self._pod.access(spec), self._triton
        if former and former.address == address:
            former.use(access)
        else:
            self._triton = Triton(address, access)
            if former:
                await former.close()
        return self._triton

    async def _keep_models(self) -> None:
        """Keeps what it takes to verify the recorded models that the operator has loaded here."""
        while True:
            self._changed.clear()
            pod, record, is_done = self._pod, self._copy.record, True
            present = set(pod.notes.models())
            for guess in guesses(record.head, pod.uid, pod.node) if record and present else ():
                assert record
                for model in (each.model for each in plan_fill(record, guess).loads.values()):
                    if is_done and model.name in present and not is_kept(pod, model):
                        try:
                            await kept_model(pod, model)
                        except StaleModel:
                            continue
                        except TritonLoraError as error:
                            self._report(f"Cannot keep the probes of {model.name}: {error}")
                            is_done = isinstance(error, Refusal)
            if not self._changed.is_set():
                self._all_kept.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._changed.wait(), None if is_done else _KEEP_RETRY_SECONDS
                )
