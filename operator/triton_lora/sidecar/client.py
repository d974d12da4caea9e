"""The operator's client for one pod's sidecar."""

import asyncio
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import aiohttp
from pydantic import ValidationError

from triton_lora.api.model import Model
from triton_lora.errors import Outage, Refusal
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.sidecar import protocol

M = TypeVar("M", bound=Model)

# Time for hundreds of gigabytes. The pull itself goes on, and the next request joins it.
PULL_SECONDS = 3600.0
_TIMEOUT = aiohttp.ClientTimeout(total=protocol.PATIENCE_SECONDS + 40, sock_connect=3)


@dataclass(frozen=True)
class SidecarLink:
    """What a pool says about its sidecars."""

    port: int
    store: str
    tokens: tuple[bytes, ...] = field(repr=False)
    """The Secret's token, and the one before it: a kubelet takes a minute to hand on a new one."""


class Sidecar:
    def __init__(
        self,
        host: str,
        pod: str,
        pod_uid: str,
        link: SidecarLink,
        on_rejected: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_rejected` is called when the sidecar rejects the token, which may have changed."""
        self.link = link
        self._host = host
        self._subject = f"The sidecar of pod {pod}"
        self._pod_uid = pod_uid
        self._on_rejected = on_rejected
        self._description: protocol.Description | None = None
        self._closed = False

    async def close(self) -> None:
        self._closed = True

    async def repository(self) -> str:
        """Returns the repository's absolute path, which is the same in Triton's container."""
        # A pod's arguments never change.
        if self._description is None:
            self._description = await self._call(protocol.DESCRIBE, Model(), protocol.Description)
        theirs, ours = self._description.store, self.link.store
        if theirs.rstrip("/") != ours.rstrip("/"):
            raise Outage(
                "SidecarMisconfigured",
                f"{self._subject} reads {theirs}, but the pool's store is {ours}: "
                "start the sidecar with the pool's store, or correct spec.store.uri.",
            )
        return self._description.repository

    async def pull(self, model: str, folder: ModelFolder) -> None:
        """Returns once the model's folder is complete."""
        await self.repository()
        message = protocol.Pull(model=model, order=folder)
        try:
            async with asyncio.timeout(PULL_SECONDS):
                while not (await self._call(protocol.PULL, message, protocol.Progress)).whole:
                    await asyncio.sleep(0.1)
        except TimeoutError as error:
            text = f"{self._subject} is still pulling {model} after {PULL_SECONDS:.0f} s."
            raise Outage("PullSlow", f"{text} Check its connection to the store.") from error

    async def keep_only(self, models: Iterable[str]) -> None:
        """Removes the folders of our other models, but none that is being pulled."""
        await self._call(protocol.KEEP, protocol.Keep(models=sorted(models)), Model)

    async def update_record(self, update: protocol.RecordUpdate) -> int | None:
        """Returns the version of the sidecar's copy."""
        return (await self._call(protocol.RECORD, update, protocol.RecordVersion)).version

    async def take_over(self, at_once: bool) -> bool:
        """Returns False, after a while, if the sidecar is still filling its Triton."""
        message = protocol.TakeOver(at_once=at_once)
        return not (await self._call(protocol.TAKE_OVER, message, protocol.Filling)).filling

    async def _call(self, path: str, message: Model, answer: type[M]) -> M:
        if self._closed:
            raise self._unreachable("the connection was closed")
        if not self.link.tokens:
            text = f"{self._subject} takes no request without the token of spec.sidecar.secretRef."
            raise Outage("CredentialsMissing", text)
        body = json.dumps(message.to_json()).encode()
        if len(body) > protocol.LARGEST_MESSAGE:
            text = f"{self._subject} takes at most {protocol.LARGEST_MESSAGE} bytes in one request."
            raise Refusal("OrderInvalid", text)
        url = f"http://{self._host}:{self.link.port}"
        try:
            async with aiohttp.ClientSession(url, timeout=_TIMEOUT) as session:
                async with session.get(protocol.CHALLENGE, allow_redirects=False) as response:
                    challenge = (await self._read(response, protocol.Challenge)).challenge
                headers = {
                    protocol.CHALLENGE_HEADER: challenge,
                    protocol.SIGNATURE_HEADER: " ".join(
                        protocol.signature(token, self._pod_uid, challenge, path, body)
                        for token in self.link.tokens
                    ),
                }
                async with session.post(
                    path, data=body, headers=headers, allow_redirects=False
                ) as response:
                    return await self._read(response, answer)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(str(error) or "the call timed out") from error

    async def _read(self, response: aiohttp.ClientResponse, answer: type[M]) -> M:
        try:
            body = await response.content.readexactly(protocol.LARGEST_MESSAGE)
        except asyncio.IncompleteReadError as end:
            body = end.partial
        if response.status == 401:
            self._on_rejected()
        with suppress(ValidationError):
            if response.status == 200:
                return answer.model_validate_json(body)
            raise protocol.Problem.model_validate_json(body).error(f"{self._subject} reports: ")
        raise self._unreachable(f"something else answers there, with status {response.status}")

    def _unreachable(self, cause: str) -> Outage:
        return Outage(
            "SidecarUnreachable",
            f"{self._subject} does not answer at {self._host}:{self.link.port}: {cause}. Check "
            "that it runs, that spec.sidecar.port is its port and that no NetworkPolicy blocks it.",
        )
