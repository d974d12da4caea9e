"""The part of the cluster that the operator is given: all of it, or some namespaces."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from triton_lora.api.crds import KINDS
from triton_lora.api.model import Json
from triton_lora.controller import metrics
from triton_lora.kube.client import NODES, ApiError, Gone, Kind, Kube, NotServed

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_RECHECK_SECONDS = 30.0


class ScopedKube(Kube):
    """A client whose cluster-wide calls cover only the operator's namespaces."""

    namespaces: Sequence[str] | None = None
    """Those that are served. None stands for all."""
    _wanted: Sequence[str] = ()
    _cluster_reads = True

    async def enter(self, wanted: Sequence[str], cluster_reads: bool) -> None:
        """Waits for the CRDs, and for a namespace to serve."""
        self._wanted, self._cluster_reads = sorted(set(wanted)), cluster_reads
        last_cause = ""
        while True:
            try:
                self.namespaces = await self._open_namespaces()
                if self.namespaces != []:
                    break
                cause = f"the operator has no rights in {', '.join(self._wanted)}."
            except (Gone, NotServed):
                cause = "the CRDs are not installed."
            except ApiError as error:
                cause = str(error)
            if cause != last_cause:
                log.warning("Waiting to start: %s", last_cause := cause)
            await asyncio.sleep(_RETRY_SECONDS)
        for name in self._wanted:
            if name not in (self.namespaces or ()):
                log.error("The namespace %s is left out: it is gone, or its Role is.", name)
        metrics.WORKING.set(1)

    async def await_other_rights(self) -> None:
        """Returns when the operator has gained or lost its rights in a namespace."""
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            with suppress(ApiError):
                if self._wanted and await self._open_namespaces() != self.namespaces:
                    log.warning("Starting again, because the rights in a namespace have changed.")
                    return

    def identifying_namespace(self, own: str) -> str:
        return super().identifying_namespace(own) if self._cluster_reads else own

    async def get(self, kind: Kind, namespace: str | None, name: str) -> Json | None:
        # Go by the setting, not by a 403: a right lost by mistake must not change the targets.
        if kind == NODES and not self._cluster_reads:
            return None
        return await super().get(kind, namespace, name)

    async def _open_namespaces(self) -> Sequence[str] | None:
        if not self._wanted:
            await self._read_kinds(None)
            return None
        names = []
        for name in self._wanted:
            try:
                await self._read_kinds(name)
                names.append(name)
            except ApiError as error:
                if error.status != 403:
                    raise
            metrics.NAMESPACE_SERVED.labels(name).set(name in names)
        return names

    async def _read_kinds(self, namespace: str | None) -> None:
        for kind in KINDS:
            await self.call("GET", Kind.of(kind).path(namespace), query={"limit": "1"})

    async def list(
        self, kind: Kind, namespace: str | None, labels: str = "", fields: str = ""
    ) -> list[Json]:
        if namespace or self.namespaces is None:
            return await super().list(kind, namespace, labels, fields)
        parts = await asyncio.gather(*(self.list(kind, e, labels, fields) for e in self.namespaces))
        return [each for part in parts for each in part]
