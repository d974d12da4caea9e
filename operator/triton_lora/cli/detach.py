"""`triton-lora detach`."""

from typing import Annotated

import typer

from triton_lora.cli import kubectl_flags as flags
from triton_lora.cli.kubectl_flags import Context, Kubeconfig, Namespace


def detach(
    deployment: Annotated[
        str, typer.Argument(help="The operator's Deployment, in the namespace of -n.")
    ] = "triton-lora-operator",
    from_: Annotated[
        list[str] | None,
        typer.Option(
            "--from",
            metavar="NAMESPACE",
            help="The adapters' namespace, or * for all. By default, those that it serves.",
        ),
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Before an uninstall: stop the operator and take its finalizers off. Models go on serving."""
    from triton_lora.plugin import detach as plugin

    where = (kubeconfig, context, namespace)
    flags.run(lambda cluster: plugin.detach(cluster, deployment, from_ or [], print), *where)
