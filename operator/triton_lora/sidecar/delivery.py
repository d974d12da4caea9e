"""Carries out the operator's requests: pulls models into the repository, and removes them."""

import asyncio
import errno
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from triton_lora.errors import Outage, Refusal
from triton_lora.identity import layout
from triton_lora.identity.manifests import Artifact
from triton_lora.identity.model_folder import MODEL_FOLDER_FORMAT, ModelFolder
from triton_lora.identity.names import ROUTER
from triton_lora.router.files import engine_files, router_files
from triton_lora.sidecar.repository import Repository, Reservation, erase, is_ours, repository_full
from triton_lora.sidecar.settings import Settings
from triton_lora.store.model_store import ModelStore

log = logging.getLogger(__name__)

_ARTIFACT_KEY = re.compile(r"(sha256:)?[0-9a-f]{12,64}")


class Delivery:
    def __init__(self, settings: Settings) -> None:
        self.repository = Repository(settings.repository, settings.size_limit)
        self._settings = settings
        self._store_with = lru_cache(maxsize=1)(partial(ModelStore, settings.store))
        self._pulls: dict[str, asyncio.Task[None]] = {}
        self._stopping = False
        self._pulled: dict[str, Path] = {}
        """A place of each file's content, by its digest. Merged models share the base's data."""

    def store(self) -> ModelStore:
        return self._store_with(self._settings.connection())

    async def pull(self, model: str, wanted: ModelFolder, patience: float | None) -> bool:
        """Starts or joins a pull. Returns False if it still runs after `patience` seconds."""
        _check(model, wanted)
        if model not in self._pulls:
            self._pulls[model] = asyncio.create_task(
                asyncio.to_thread(self._write_folder, model, wanted)
            )
            self._pulls[model].add_done_callback(partial(self._ended, model))
        done, _ = await asyncio.wait([self._pulls[model]], timeout=patience)
        for pull in done:
            pull.result()
        return bool(done)

    async def keep_only(self, models: Collection[str]) -> None:
        # All are set aside before the first await, so that no pull finds one that is about to go.
        retired = sorted(set(self.repository.models()) - set(models) - set(self._pulls))
        folders = [self.repository.set_aside(model) for model in retired]
        for model, folder in zip(retired, folders, strict=True):
            await asyncio.to_thread(erase, folder)
            log.info("Removed %s", model)
        await asyncio.to_thread(self.repository.drop_notes_but, {*models, *self._pulls})
        for digest, path in list(self._pulled.items()):
            if not path.exists():
                self._pulled.pop(digest, None)

    async def stop(self, _application: object) -> None:
        self._stopping = True

    def _ended(self, model: str, pull: asyncio.Task[None]) -> None:
        del self._pulls[model]
        if not pull.cancelled() and (error := pull.exception()):
            log.warning("Cannot pull %s: %s", model, error)

    def _write_folder(self, model: str, wanted: ModelFolder) -> None:
        if self.repository.is_complete(model):
            return
        artifact = None
        if wanted.artifact:
            artifact = self._artifact(wanted.artifact, wanted.upload).only(wanted.member)
        written = {f"1/{name}": text.encode() for name, text in wanted.texts.items()}
        written["config.pbtxt"] = wanted.config.encode()
        code = router_files() if model == ROUTER else engine_files(wanted.code)
        written |= {f"1/{name}": content for name, content in code.items()}
        if artifact and "model.py" in artifact.files:
            # Keeps Python from making a folder of this name, which Triton would take for a change.
            written["1/__pycache__"] = b""
        size = sum(map(len, written.values()))
        size += sum(file.size for file in artifact.files.values()) if artifact else 0
        try:
            with (
                self.repository.reserved(model, size) as reservation,
                self.repository.staged(model) as folder,
            ):
                if artifact:
                    self._download(artifact, folder / "1", reservation)
                    erase(folder / "1" / "__pycache__")
                for name, content in written.items():
                    (folder / name).write_bytes(content)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise repository_full(f"the disk filled up while {model} was written") from error
            message = f"Cannot write {model} to {self.repository.folder}: {error}."
            raise Outage("PullFailed", f"{message} Check the pod's volume.") from error
        for name, file in artifact.files.items() if artifact else ():
            self._pulled[file.sha256] = self.repository.folder / model / "1" / name
        log.info("Pulled %s, %d bytes", model, size)

    def _artifact(self, key: str, upload: str | None) -> Artifact:
        store = self.store()
        artifact = store.find("artifacts", key, Artifact)
        if artifact is None or artifact.upload != upload:
            raise Outage(
                "ArtifactMissing",
                f"{store.uri(layout.manifest_key('artifacts', key))} at {store.endpoint} "
                f"is missing or not of the upload {upload}. Unless it was just removed, the "
                "sidecar reads another server than the pool: correct its --endpoint.",
            )
        return artifact

    def _download(self, artifact: Artifact, folder: Path, reservation: Reservation) -> None:
        def count(size: int) -> None:
            if self._stopping:
                raise Outage("SidecarUnreachable", "It is shutting down.")
            reservation.written += size

        store = self.store()
        store.download(artifact, folder, count, nearby=self._pulled.get)


@dataclass(frozen=True)
class OwnFolders:
    """The repository as the sidecar's own loads use it."""

    delivery: Delivery

    async def repository(self) -> str:
        return str(self.delivery.repository.folder)

    async def pull(self, model: str, folder: ModelFolder) -> None:
        await self.delivery.pull(model, folder, None)

    async def keep_only(self, models: set[str]) -> None:
        await self.delivery.keep_only(models)


def _check(model: str, wanted: ModelFolder) -> None:
    if wanted.format > MODEL_FOLDER_FORMAT:
        raise Refusal(
            "SidecarTooOld",
            f"The pull request has format {wanted.format}, which only a later release reads: give "
            "the sidecar the operator's image.",
        )
    if not is_ours(model):
        cause = f"{model[:80]!r} names no revision and no engine"
    elif model == ROUTER and (wanted.artifact or wanted.texts):
        cause = f"{ROUTER} takes no files but the sidecar's own"
    elif (wanted.artifact is None) != (wanted.upload is None):
        cause = "it must name both an artifact and its upload, or neither"
    elif wanted.artifact is not None and not _ARTIFACT_KEY.fullmatch(wanted.artifact):
        cause = f"{wanted.artifact[:80]!r} is not an artifact's key"
    else:
        return
    raise Refusal("OrderInvalid", f"The pull request is invalid: {cause}.")
