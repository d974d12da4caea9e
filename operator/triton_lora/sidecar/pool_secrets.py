"""Makes the sidecar's token and the API keys. A hook of the pool's chart runs this:

python -m triton_lora.sidecar.pool_secrets NAMESPACE SECRET/KEY...
"""

import asyncio
import base64
import secrets
import sys
from collections.abc import Sequence

from triton_lora.api.model import Json
from triton_lora.errors import TritonLoraError
from triton_lora.kube.client import SECRETS, Kube

# The chart of release 0.2 rendered these Secrets, so Helm, Argo CD or Flux would now prune them.
_KEEP = {
    "helm.sh/resource-policy": "keep",
    "argocd.argoproj.io/sync-options": "Prune=false",
    "argocd.argoproj.io/compare-options": "IgnoreExtraneous",
    "kustomize.toolkit.fluxcd.io/prune": "disabled",
}


async def ensure_secret(kube: Kube, namespace: str, name: str, key: str) -> bool:
    """Gives the key a random value unless it has one. Returns whether it did."""
    found = await kube.get(SECRETS, namespace, name)
    body: Json = {"metadata": {"name": name, "annotations": _KEEP}}
    if is_missing := not (found or {}).get("data", {}).get(key):
        body["data"] = {key: base64.b64encode(secrets.token_hex(32).encode()).decode()}
    if found:
        await kube.patch(SECRETS, namespace, name, body)
    else:
        # A POST has no name in its path, so it would need the right to create any Secret.
        body |= {"apiVersion": "v1", "kind": "Secret"}
        await kube.apply(SECRETS, namespace, body, "triton-lora")
    return is_missing


async def _main(namespace: str, wanted: Sequence[str]) -> None:
    kube = await Kube.connect()
    try:
        for name, _, key in (each.partition("/") for each in wanted):
            is_new = await ensure_secret(kube, namespace, name, key)
            print(f"{'Made' if is_new else 'Kept'} the {key} in the Secret {name}.")
    finally:
        await kube.close()


if __name__ == "__main__":
    try:
        asyncio.run(_main(sys.argv[1], sys.argv[2:]))
    except TritonLoraError as error:
        sys.exit(
            f"error: {error.message} To do without this hook, set the chart's "
            "existingSecret of sidecar, restrictedApi and gateway."
        )
