"""The one place where status and Events are written."""

import logging
from collections.abc import Callable

from triton_lora.api.conditions import READY, Status
from triton_lora.api.model import API_VERSION
from triton_lora.api.resource import Resource
from triton_lora.clients.kube import Kind, Kube
from triton_lora.controller import metrics
from triton_lora.controller.copies import Copies
from triton_lora.controller.events import Events
from triton_lora.controller.queue import key_of
from triton_lora.decide.state import State

log = logging.getLogger(__name__)


class StatusWriter:
    def __init__(self, kube: Kube, copies: Copies | None = None) -> None:
        self.copies = copies or Copies(watched=False)
        """Of the resources, by their keys."""
        self._kube = kube
        self._events = Events(kube)

    async def write(
        self,
        resource: Resource,
        status: Status,
        state: State,
        on_change: Callable[[], None] | None = None,
    ) -> bool:
        """Silent, and False, where nothing changed. Raises Conflict where the object has."""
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
            await self.copies.noting(key_of(resource), replacing)
        finally:
            # A write can land and lose its answer. The next pass then finds nothing to change.
            if on_change:
                on_change()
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
        self._events.post(resource, reason, message, "Warning" if warning else "Normal")
