"""How the operator gets into a pool's pods, from the pool's spec and its Secrets."""

from dataclasses import dataclass

from triton_lora.api.conditions import Failure
from triton_lora.api.pool import TritonPool
from triton_lora.clients.kube import Kube
from triton_lora.clients.sidecar import SidecarLink
from triton_lora.clients.sidecar_protocol import TOKEN_KEY, token_from
from triton_lora.clients.store_keys import read_secret
from triton_lora.decide.state import failure_of
from triton_lora.errors import TritonLoraError


@dataclass(frozen=True)
class Access:
    sidecar: SidecarLink | None = None
    problem: Failure | None = None
    """What is wrong with a Secret. Its last good content stays in use."""


async def read_access(kube: Kube, pool: TritonPool, before: Access) -> Access:
    if (spec := pool.spec.sidecar) is None:
        return Access()
    tokens, problem = before.sidecar.tokens if before.sidecar else (), None
    name = spec.secret_ref.name
    data = await read_secret(kube, pool.namespace, name)
    try:
        token = token_from(data.get(TOKEN_KEY, b""), f"The key {TOKEN_KEY} of the Secret {name}")
        tokens = tokens if tokens[:1] == (token,) else (token, *tokens[:1])
    except TritonLoraError as error:
        problem = failure_of(error)
    return Access(SidecarLink(spec.port, pool.spec.store.uri, tokens), problem)
