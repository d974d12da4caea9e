"""Posts Events beside the passes, at a bounded rate."""

import logging
import time
from datetime import UTC, datetime

from triton_lora.api.resource import Resource
from triton_lora.clients.kube import EVENTS, ApiError, Kube
from triton_lora.controller.tasks import spawn

log = logging.getLogger(__name__)

COMPONENT = "triton-lora-operator"
_MESSAGE_LIMIT = 1024
# A rollout on two pods has about ten. A fleet's would be most of what the API server is sent.
BURST, PER_SECOND = 500, 10


class Events:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._allowances: dict[str, tuple[float, float]] = {}
        """What was left, and when. By type, so that good news cannot crowd out a warning."""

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
