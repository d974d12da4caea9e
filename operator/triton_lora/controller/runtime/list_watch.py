"""Lists the objects of one kind, and then follows their changes."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from triton_lora.api.model import Json
from triton_lora.controller.runtime.health import Health
from triton_lora.kube.client import ApiError, Kube, Selection

log = logging.getLogger(__name__)

Change = Literal["LISTED", "ADDED", "MODIFIED", "DELETED"]
Handler = Callable[[Change, Json], None]
"""An object that was deleted while the watch was broken has only `_KEPT` in its metadata."""

_KEPT = ("namespace", "name", "uid", "resourceVersion", "labels")
# A dead connection stays silent, so each watch is opened anew after this time.
_WATCH_SECONDS = 120
# This allows for one attempt that hangs.
_STUCK_SECONDS = 300.0
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0
_UNANSWERED, _EXPIRED, _OVERLOADED = 0, 410, 429


@dataclass(eq=False)
class ListWatch:
    _kube: Kube
    _health: Health
    _selection: Selection
    _handle: Handler

    def __post_init__(self) -> None:
        self.listed = asyncio.Event()
        self._known: dict[str, Json] = {}
        """The metadata by uid, to tell what a later listing has changed."""
        self._version: str | None = None

    async def run(self) -> None:
        """Runs until it is cancelled. It outlasts any outage or refusal of the API server."""
        self._report_alive()
        try:
            await self._keep_following()
        except asyncio.CancelledError:
            self._health.forget(self)
            raise

    async def _keep_following(self) -> None:
        pause, last_status = _SHORTEST_PAUSE_SECONDS, None
        while True:
            try:
                await self._follow()
                pause, last_status = _SHORTEST_PAUSE_SECONDS, None
            except ApiError as error:
                # A restart of the operator would not help against a refusal.
                if error.status != _UNANSWERED:
                    self._report_alive()
                if error.status not in (_UNANSWERED, _OVERLOADED):
                    self._version = None
                if error.status not in (_EXPIRED, last_status):
                    log.warning("The watch of %s is interrupted: %s", self._selection, error)
                pause, last_status = min(2 * pause, _LONGEST_PAUSE_SECONDS), error.status
            await asyncio.sleep(pause)

    async def _follow(self) -> None:
        if self._version is None:
            self._version = await self._list()
            self.listed.set()
        async with self._kube.changes(self._selection, self._version, _WATCH_SECONDS) as events:
            self._report_alive()
            async for event in events:
                if event["type"] != "BOOKMARK":
                    self._tell(event["type"], event["object"])
                self._version = event["object"]["metadata"]["resourceVersion"]

    async def _list(self) -> str:
        """Tells what differs from the last known state. Returns the version to watch from."""
        missing, version = dict(self._known), ""
        async for page in self._kube.listing(self._selection):
            version = page["metadata"]["resourceVersion"]
            for found in page["items"]:
                known = missing.pop(found["metadata"]["uid"], {})
                if known.get("resourceVersion") != found["metadata"]["resourceVersion"]:
                    self._tell("LISTED", found)
        for metadata in missing.values():
            self._tell("DELETED", {"metadata": metadata})
        return version

    def _tell(self, change: Change, found: Json) -> None:
        metadata = found["metadata"]
        if change == "DELETED":
            self._known.pop(metadata["uid"], None)
        else:
            self._known[metadata["uid"]] = {key: metadata[key] for key in _KEPT if key in metadata}
        try:
            self._handle(change, found)
        except Exception:
            # One odd object must not hide the changes of all others.
            log.exception("An event of %s in %s was dropped", metadata["name"], self._selection)

    def _report_alive(self) -> None:
        self._health.expect(self, _STUCK_SECONDS, f"The watch of {self._selection} is stuck.")
