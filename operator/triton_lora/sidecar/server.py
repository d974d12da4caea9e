"""The sidecar's HTTP interface."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from triton_lora.api.model import Model
from triton_lora.api.pool import StoreSpec
from triton_lora.errors import Outage, Refusal, TritonLoraError
from triton_lora.sidecar import protocol
from triton_lora.sidecar.delivery import Delivery, OwnFolders
from triton_lora.sidecar.filling.filler import Filler
from triton_lora.sidecar.filling.surroundings import Surroundings
from triton_lora.sidecar.settings import Settings
from triton_lora.tasks import spawn

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Model)

_REJECTED = Outage(
    "SidecarRejected",
    "The request is not signed for this pod with its token. Give the sidecar the Secret that the "
    "pool's spec.sidecar.secretRef names, and the pod's metadata.uid as --pod-uid.",
)


def application(settings: Settings, patience: float = protocol.PATIENCE_SECONDS) -> web.Application:
    _check(settings)
    delivery, gate = Delivery(settings), protocol.Gate(settings.pod_uid, settings.token)
    filler = Filler(
        Surroundings(
            uid=settings.pod_uid,
            node=settings.node,
            host=settings.host,
            store_uri=settings.store,
            store=delivery.store,
            fallback=settings.fallback,
            token=settings.token,
            access=settings.access,
            folders=OwnFolders(delivery),
            notes=delivery.repository,
        )
    )

    async def filling(_: web.Application) -> AsyncIterator[None]:
        task = spawn(filler.run())
        yield
        task.cancel()
        await asyncio.wait([task])

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def challenge(_: web.Request) -> web.Response:
        return _answer(protocol.Challenge(challenge=gate.challenge()))

    async def describe(_: Model) -> Model:
        folder = str(delivery.repository.folder)
        return protocol.Description(repository=folder, store=settings.store)

    async def pull(message: protocol.Pull) -> Model:
        is_whole = await delivery.pull(message.model, message.order, patience)
        filler.folders_changed()
        return protocol.Progress(whole=is_whole)

    async def record(message: protocol.RecordUpdate) -> Model:
        return protocol.RecordVersion(version=await filler.update_record(message))

    async def take_over(message: protocol.TakeOver) -> Model:
        return protocol.Filling(filling=not await filler.hand_over(message.at_once, patience))

    async def keep(message: protocol.Keep) -> Model:
        await delivery.keep_only(message.models)
        return Model()

    # No decompression, so that the size limit bounds the memory that an unsigned request can take.
    app = web.Application(
        client_max_size=protocol.LARGEST_MESSAGE, handler_args={"auto_decompress": False}
    )
    app.router.add_get(protocol.HEALTH, health)
    app.router.add_get(protocol.CHALLENGE, challenge)
    app.router.add_post(protocol.DESCRIBE, _signed(gate, Model, describe))
    app.router.add_post(protocol.PULL, _signed(gate, protocol.Pull, pull))
    app.router.add_post(protocol.KEEP, _signed(gate, protocol.Keep, keep))
    app.router.add_post(protocol.RECORD, _signed(gate, protocol.RecordUpdate, record))
    app.router.add_post(protocol.TAKE_OVER, _signed(gate, protocol.TakeOver, take_over))
    app.cleanup_ctx.append(filling)
    app.on_shutdown.append(delivery.stop)
    return app


def run_sidecar(settings: Settings, address: str | None, port: int) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("triton_lora").setLevel(logging.INFO)
    app = application(settings)
    log.info("Filling %s from %s, on port %d", settings.repository, settings.store, port)
    try:
        web.run_app(app, host=address, port=port, access_log=None, print=None, shutdown_timeout=2)
    except OSError as error:
        message = f"Cannot listen on port {port}: {error.strerror}. Check --address and --port."
        raise Refusal("SidecarMisconfigured", message) from error


def _check(settings: Settings) -> None:
    """Checks the settings at the start, so that a mistake stops the rollout of the pods."""
    settings.token()
    settings.connection()
    store = {"uri": settings.store, "endpoint": settings.endpoint, "region": settings.region}
    try:
        StoreSpec.model_validate(store)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        flag = "store" if name == "uri" else name
        message = f"--{flag} is not valid: give it the value of the pool's spec.store.{name}."
        raise Refusal("SidecarMisconfigured", message) from None


def _signed(gate: protocol.Gate, kind: type[M], work: Callable[[M], Awaitable[Model]]) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        body = await request.read()
        challenge = request.headers.get(protocol.CHALLENGE_HEADER, "")
        signatures = request.headers.get(protocol.SIGNATURE_HEADER, "")
        try:
            if not gate.admits(challenge, signatures, request.path, body):
                return _answer(protocol.Problem.of(_REJECTED), 401)
            return _answer(await work(_parsed(kind, body)))
        except TritonLoraError as error:
            return _answer(protocol.Problem.of(error), 422 if isinstance(error, Refusal) else 503)
        except Exception:
            log.exception("A request failed unexpectedly")
            return _answer(protocol.Problem.of(Outage("InternalError", "See its log.")), 500)

    return handle


def _parsed(kind: type[M], body: bytes) -> M:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise Refusal(
            "OrderInvalid",
            f"The request is invalid at {'.'.join(map(str, first['loc']))[:200]}: {first['msg']}. "
            "Give the sidecar the operator's image.",
        ) from error


def _answer(message: Model, status: int = 200) -> web.Response:
    return web.json_response(message.to_json(), status=status)
