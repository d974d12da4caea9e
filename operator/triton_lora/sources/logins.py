"""A user's own logins for the schemes whose client does not find them itself. Never for Jobs."""

import base64
import json
import netrc
import os
from pathlib import Path

from triton_lora.api.addresses import Address
from triton_lora.sources.access import Access


def own_access(address: Address) -> Access:
    """A file that is missing or malformed counts as no login, and the server then says so."""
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
