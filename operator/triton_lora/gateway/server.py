"""Runs the gateway until it is told to stop."""

import asyncio
import logging
import os
import socket
import sys
from functools import lru_cache, partial

import uvicorn
import uvloop
from prometheus_client import start_http_server

from triton_lora.errors import Refusal
from triton_lora.gateway.app import application
from triton_lora.gateway.directory import Directory
from triton_lora.gateway.metrics import Metrics
from triton_lora.gateway.settings import SHORTEST_KEY, Settings
from triton_lora.gateway.templates import Templates
from triton_lora.kube.client import Kube
from triton_lora.store.model_store import ModelStore

log = logging.getLogger(__name__)

# Longer than that of load balancers and clients, so that they never use a connection as it closes.
_KEEP_ALIVE_SECONDS = 620
_STORE_SECONDS = 10


def run_gateway(settings: Settings, address: str | None, port: int, metrics_port: int) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("triton_lora").setLevel(logging.INFO)
    if not settings.client_keys():
        raise Refusal(
            "CredentialsMissing",
            f"{settings.api_keys / 'key'} is missing or has fewer than {SHORTEST_KEY} characters: "
            "set it to a random value, such as that of `openssl rand -hex 32`.",
        )
    settings.connection()
    # Where torch is installed, transformers would spend seconds and 400 MB on importing it.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_OFFLINE="1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    uvloop.run(_serve(settings, address, port, metrics_port))


async def _serve(settings: Settings, address: str | None, port: int, metrics_port: int) -> None:
    directory, templates, metrics = Directory(settings.pool), Templates(), Metrics()
    store_with = lru_cache(maxsize=1)(
        partial(ModelStore, settings.store, read_timeout=_STORE_SECONDS)
    )
    app = application(
        settings, directory, lambda: store_with(settings.connection()), templates, metrics
    )
    kube = await Kube.connect()
    async with asyncio.TaskGroup() as tasks:
        following = tasks.create_task(directory.follow(kube, settings.namespace))
        # Not before, or it would answer that an adapter does not exist.
        await directory.is_loaded.wait()
        config = uvicorn.Config(
            app,
            address or "",
            port,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        start_http_server(metrics_port, address or everywhere, metrics.registry)
        log.info("Serving the pool %s on port %d", settings.pool, port)
        await uvicorn.Server(config).serve()
        following.cancel()
    await templates.close()
    await kube.close()
