"""Reads the keys of a pool's store from its Secret."""

import base64

from triton_lora.api.pool import StoreSpec
from triton_lora.kube.client import SECRETS, Kube
from triton_lora.store.s3 import Connection


async def connection_for(kube: Kube, namespace: str, spec: StoreSpec) -> Connection:
    if spec.secret_ref is None:
        return Connection(spec.endpoint, spec.region)
    name = spec.secret_ref.name
    data = await read_secret(kube, namespace, name)
    return Connection.from_secret(spec.endpoint, spec.region, name, data)


async def read_secret(kube: Kube, namespace: str, name: str) -> dict[str, bytes]:
    """Returns the Secret's data, which is empty if the Secret does not exist."""
    secret = await kube.get(SECRETS, namespace, name) or {}
    return {key: base64.b64decode(value) for key, value in secret.get("data", {}).items()}
