"""The one place where status and Events are written."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from triton_lora.api.conditions import READY, Status
from triton_lora.api.model import API_VERSION
from triton_lora.api.resource import Resource
from triton_lora.controller import metrics
from triton_lora.controller.runtime.cache import Cache
from triton_lora.controller.runtime.queue import key_of
from triton_lora.decide.state import State
from triton_lora.kube.client import EVENTS, ApiError, Kind, Kube
from triton_lora.tasks import spawn

log = logging.getLogger(__name__)
COMPONENT = "triton-lora-operator"
_MESSAGE_LIMIT = 1024
# A rollout on two pods posts about ten Events. Unlimited, a fleet's would flood the API server.
BURST, PER_SECOND = 500, 10


class StatusWriter:
    def __init__(self, kube: Kube) -> None:
        self.cache = Cache()
        """The resources as last listed or written, by key."""
        self._kube = kube
        self._events = Events(kube)

    async def write(
        self,
        resource: Resource,
        status: Status,
        state: State,
        on_change: Callable[[], None] | None = None,
    ) -> bool:
        """Returns whether the stored status has changed. Raises Conflict if the object is newer."""
        # Compared as stored, which has whole seconds only.
        if status == resource.status or (stored := status.to_json()) == resource.status.to_json():
            metrics.OBJECTS.record(key_of(resource), status, status)
            return False
        body = {
            "apiVersion": API_VERSION,
            "kind": resource.kind,
            "metadata": {
                "name": resource.name,
                "resourceVersion": resource.metadata.resource_version,
            },
            "status": stored,
        }
        kind = Kind.of(type(resource))
        replacing = self._kube.replace_status(kind, resource.namespace, resource.name, body)
        try:
            written = await self.cache.record(key_of(resource), replacing)
        finally:
            # A write can land and lose its answer. The next reconcile would then see no change.
            if on_change:
                on_change()
        metrics.OBJECTS.record(key_of(resource), resource.status, status)
        before, after = resource.status.condition(READY), status.condition(READY)
        if after and not (
            before and (before.reason, before.message) == (after.reason, after.message)
        ):
            warning = state.kind in ("troubled", "stalled")
            self.event(resource, after.reason, after.message, warning=warning)
        # An older CRD drops the fields that it does not know, so a write may change nothing.
        assert written
        return bool(written["metadata"]["resourceVersion"] != resource.metadata.resource_version)

    def event(self, resource: Resource, reason: str, message: str, warning: bool = False) -> None:
        level = logging.WARNING if warning else logging.INFO
        log.log(level, "%s: %s: %s", key_of(resource), reason, message, extra={"reason": reason})
        self._events.post(resource, reason, message, "Warning" if warning else "Normal")


class Events:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._allowances: dict[str, tuple[float, float]] = {}
        """A token bucket for each type, so that normal Events cannot crowd out a warning."""

    def post(self, resource: Resource, reason: str, message: str, type: str) -> None:
        now = time.monotonic()
        left, since = self._allowances.get(type, (BURST, now))
        if (left := min(BURST, left + (now - since) * PER_SECOND)) >= 1:
            self._allowances[type] = (left - 1, now)
            spawn(self._send(resource, reason, message, type))

    async def _send(self, resource: Resource, reason: str, message: str, type: str) -> None:
        now = datetime.now(UTC)
        stamp = now.strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            # The time in the name keeps the Events of one second in order.
            "metadata": {"name": f"{resource.name}.{int(now.timestamp() * 1e6):x}"},
            "involvedObject": resource.reference | {"namespace": resource.namespace},
            "type": type,
            "reason": reason,
            "message": message[:_MESSAGE_LIMIT],
            "source": {"component": COMPONENT},
            "reportingComponent": COMPONENT,
            "firstTimestamp": stamp,
            "lastTimestamp": stamp,
            "count": 1,
        }
        try:
            await self._kube.create(EVENTS, resource.namespace, event)
        except ApiError as error:
            log.warning("An Event was lost: %s", error)
