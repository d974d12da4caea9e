"""`triton-lora gateway`."""

from pathlib import Path
from typing import Annotated

import typer

from triton_lora.cli.cluster import Address, Endpoint, Region, StoreKeys, TlsCa, TlsClient


def gateway(
    pool: Annotated[str, typer.Option(help="The TritonPool whose adapters it serves.")],
    namespace: Annotated[str, typer.Option(help="The pool's namespace.")],
    store: Annotated[str, typer.Option(help="The pool's spec.store.uri, for the tokenizers.")],
    api_keys: Annotated[Path, typer.Option(help="A mounted Secret with the clients' `key`.")],
    endpoint: Endpoint = None,
    region: Region = None,
    store_keys: StoreKeys = None,
    tls_ca: TlsCa = None,
    tls_server_name: Annotated[
        str | None, typer.Option(help="The name in Triton's certificate.")
    ] = None,
    tls_client: TlsClient = None,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="The largest request.")] = 2**21,
    max_batch: Annotated[int, typer.Option(min=1, help="The most texts in a request.")] = 512,
    address: Address = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="For the API.")] = 8080,
    metrics_port: Annotated[int, typer.Option(min=1, max=65535, help="For Prometheus.")] = 9090,
) -> None:
    """Serve OpenAI's API, reranking and classification for a pool. The pool's chart runs this."""
    from triton_lora.gateway.server import run_gateway
    from triton_lora.gateway.settings import Settings

    storage, tls = (endpoint, region, store_keys), (tls_ca, tls_server_name, tls_client)
    settings = Settings(pool, namespace, store, api_keys, *storage, *tls, max_body_bytes, max_batch)
    run_gateway(settings, address, port, metrics_port)
