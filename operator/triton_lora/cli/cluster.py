"""The commands that pods run, and the one that writes the CRDs."""

from pathlib import Path
from typing import Annotated

import typer

# The sidecar and the gateway share these.
Endpoint = Annotated[str | None, typer.Option(help="The S3 server, if it is not AWS.")]
Region = Annotated[str | None, typer.Option(help="The bucket's region.")]
StoreKeys = Annotated[
    Path | None,
    typer.Option(help="The store's Secret, mounted. Without it, the pod's own identity."),
]
Address = Annotated[
    str | None, typer.Option(envvar="POD_IP", help="Where to listen. The default is all.")
]
TlsCa = Annotated[Path | None, typer.Option(help="The CA of Triton's certificate, for TLS.")]
TlsClient = Annotated[Path | None, typer.Option(help="A mounted Secret with tls.crt and tls.key.")]


def operator() -> None:
    """Run the operator. The chart's Deployment does this."""
    from triton_lora.controller.main import run_operator
    from triton_lora.controller.settings import Settings

    run_operator(Settings())


def job(result_file: Annotated[Path, typer.Option()]) -> None:
    """Run one snapshot, inspection, export or build. The operator's Jobs do this."""
    from triton_lora.builder.jobs.run import run_job

    raise typer.Exit(run_job(result_file))


def sidecar(
    store: Annotated[str, typer.Option(help="The pool's spec.store.uri.")],
    repository: Annotated[Path, typer.Option(help="Triton's --model-repository.")],
    pod_uid: Annotated[str, typer.Option(envvar="POD_UID", help="The pod's metadata.uid.")],
    endpoint: Endpoint = None,
    region: Region = None,
    store_keys: StoreKeys = None,
    token_file: Annotated[
        Path | None, typer.Option(help="The pool's token. Without it, $TRITON_LORA_SIDECAR_TOKEN.")
    ] = None,
    size_limit: Annotated[
        str | None, typer.Option(help="The volume's sizeLimit, such as 100Gi.")
    ] = None,
    address: Address = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The pool's sidecar.port.")] = 8003,
    node: Annotated[
        str | None, typer.Option(envvar="NODE_NAME", help="The pod's spec.nodeName.")
    ] = None,
    triton_keys: Annotated[
        Path | None, typer.Option(help="The Secret of the pool's restrictedApi, mounted.")
    ] = None,
    tls_ca: TlsCa = None,
    tls_client: TlsClient = None,
    records: Annotated[
        Path | None, typer.Option(help="The optional ConfigMap triton-lora-records, mounted.")
    ] = None,
) -> None:
    """Pull models for Triton, and fill it when it starts empty. A Triton pod runs this."""
    from triton_lora.sidecar.server import run_sidecar
    from triton_lora.sidecar.settings import Settings, size_from

    limit = size_from(size_limit) if size_limit else None
    settings = Settings(
        *(store, repository, pod_uid, endpoint, region, store_keys, token_file, limit),
        host=address or "127.0.0.1",
        node=node,
        triton_keys=triton_keys,
        tls_ca=tls_ca,
        tls_client=tls_client,
        records=records,
    )
    run_sidecar(settings, address, port)


def crds(folders: list[Path]) -> None:
    """Write the CRDs into each folder."""
    from triton_lora.api.crds import crd_files

    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in crd_files().items():
            (folder / name).write_text(text)
