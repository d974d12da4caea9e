"""The credentials for reading a source, and the addresses that reading it may lead to."""

import base64
import json
import netrc
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from triton_lora.api.addresses import Address
from triton_lora.errors import Refusal

if TYPE_CHECKING:
    from triton_lora.store.s3 import Connection


@dataclass(frozen=True)
class Access:
    s3: "Connection | None" = None
    endpoint: str | None = None
    """The Hugging Face server, where it is not the public one."""
    token: str | None = field(default=None, repr=False)
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    volume: Path | None = None
    """Where the claim of a pvc:// address is mounted."""
    allowed: tuple[Address, ...] | None = None
    """The prefixes that redirects, links and neighbouring files must stay in. None allows all."""

    def permits(self, place: Address, start: Address) -> bool:
        """Whether reading `start`, which the caller has already allowed, may lead to `place`."""
        return self.allowed is None or any(place.is_within(p) for p in (start, *self.allowed))


def plain_token(token: str | None) -> str | None:
    """Returns a token that is valid in a header. HTTP clients leak an invalid one in errors."""
    # A Secret made from a file ends in a newline.
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise Refusal("SourceDenied", "The token has invalid characters: copy it again.")
    return token or None


def own_access(address: Address) -> Access:
    """Returns the user's own login from .netrc or Docker's config. Jobs must not call this.

    A missing or malformed file counts as no login, and the server then denies access.
    """
    try:
        if address.scheme == "https":
            return _from_netrc(address.root)
        if address.scheme == "oci":
            return _from_docker_config(address.root)
    except (OSError, ValueError, LookupError, TypeError, netrc.NetrcParseError):
        pass
    return Access()


def _from_netrc(host: str) -> Access:
    # Not the "default" entry, which would hand a password to any address that someone pastes.
    machines = netrc.netrc(os.environ.get("NETRC")).hosts
    username, _, password = machines.get(host) or machines[host.rpartition(":")[0]]
    return Access(username=username, password=password)


def _from_docker_config(registry: str) -> Access:
    folder = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    key = "https://index.docker.io/v1/" if registry == "docker.io" else registry
    login = json.loads((folder / "config.json").read_bytes())["auths"][key]["auth"]
    username, _, password = base64.b64decode(login).decode().partition(":")
    return Access(username=username, password=password)
