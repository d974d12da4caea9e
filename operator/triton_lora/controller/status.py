"""The one place where status and Events are written."""

import logging
from datetime import UTC, datetime

from triton_lora.api.conditions import READY, Status
from triton_lora.api.model import API_VERSION
from triton_lora.api.resource import Resource
from triton_lora.clients.kube import EVENTS, ApiError, Kind, Kube
from triton_lora.controller import metrics
from triton_lora.controller.queue import key_of
from triton_lora.controller.tasks import spawn
from triton_lora.decide.state import State

log = logging.getLogger(__name__)

COMPONENT = "triton-lora-operator"
_EVENT_MESSAGE_LIMIT = 1024


class StatusWriter:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube

    async def write(self, resource: Resource, status: Status, state: State) -> bool:
        """Silent, and False, where nothing changed. Raises Conflict where the object has."""
        # Compared as stored, which has whole seconds only.
        if status.to_json() == resource.status.to_json():
            metrics.OBJECTS.record(key_of(resource), status, status)
            return False
        body = {
            "apiVersion": API_VERSION,
            "kind": resource.kind,
            "metadata": {
                "name": resource.name,
                "resourceVersion": resource.metadata.resource_version,
            },
            "status": status.to_json(),
        }
        kind = Kind.of(type(resource))
        await self._kube.replace_status(kind, resource.namespace, resource.name, body)
        metrics.OBJECTS.record(key_of(resource), resource.status, status)
        before, after = resource.status.condition(READY), status.condition(READY)
        if after and not (
            before and (before.reason, before.message) == (after.reason, after.message)
        ):
            warning = state.kind in ("troubled", "stalled")
            self.event(resource, after.reason, after.message, warning=warning)
        return True

    def event(self, resource: Resource, reason: str, message: str, warning: bool = False) -> None:
        level = logging.WARNING if warning else logging.INFO
        log.log(level, "%s: %s: %s", key_of(resource), reason, message, extra={"reason": reason})
        spawn(self._post(resource, reason, message, "Warning" if warning else "Normal"))

    async def _post(self, resource: Resource, reason: str, message: str, type: str) -> None:
        now = datetime.now(UTC)
        stamp = now.strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            # The time in the name keeps the Events of one second in order.
            "metadata": {"name": f"{resource.name}.{int(now.timestamp() * 1e6):x}"},
            "involvedObject": resource.reference | {"namespace": resource.namespace},
            "type": type,
            "reason": reason,
            "message": message[:_EVENT_MESSAGE_LIMIT],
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
