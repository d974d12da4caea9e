"""Looks whether the sources that Jobs would read exist.

A plan runs before its change is reviewed. So it sends no credential but the store's keys, and those
only to the store's own server. Besides that it asks only the public Hub, and servers that the
cluster's resources already name.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

from triton_lora.api.addresses import Address, parse_address, parse_prefix
from triton_lora.api.conditions import Failure
from triton_lora.api.sources import AllowedSource
from triton_lora.decide.prediction.sources import SourceRead
from triton_lora.errors import Outage, Refusal, TritonLoraError
from triton_lora.sources.schemes import web
from triton_lora.store.objects import AccessDenied, NotFound
from triton_lora.store.s3 import Bucket, Connection

_SECONDS = 10
_LARGEST_LISTING = 16 * 2**20


@dataclass
class SourceCheck:
    approved: Sequence[AllowedSource]
    """The sources that the cluster's resources name before the change."""
    stores: Mapping[str, Connection]
    """By pool, for the stores that the plan may open."""
    missing: dict[SourceRead, Failure] = field(default_factory=dict)
    unchecked: dict[str, list[str]] = field(default_factory=dict)
    """By cause, the addresses that could not be checked."""
    _down: dict[str, str] = field(default_factory=dict)

    def check(self, read: SourceRead) -> None:
        address = parse_address(read.source.uri)
        server = f"{read.pool} {address.scheme} {read.access.endpoint}"
        server += address.root if address.scheme == "https" else ""
        try:
            if not (cause := self._down.get(server)) and self._exists(read, address):
                return
        except TritonLoraError as error:
            cause = error.message
            # Or each further source would wait for the same timeout.
            if isinstance(error, Outage) and not isinstance(error, AccessDenied):
                self._down[server] = cause
        if cause or read.source.digest:
            cause = cause or "It was not found, but the store may have the files of its digest."
            self.unchecked.setdefault(cause, []).append(str(address))
        else:
            message = f"{address} does not exist, or is private: check the address."
            self.missing[read] = Failure(reason="SourceNotFound", message=message)

    def _exists(self, read: SourceRead, address: Address) -> bool:
        access = read.access
        if address.scheme not in ("s3", "hf", "https"):
            raise _not_checked(f"Only a Job reads {address.scheme}:// sources.")
        if access.secret_ref:
            raise _not_checked(f"Only a Job gets the Secret {access.secret_ref.name}.")
        if address.scheme == "s3":
            store = self.stores.get(read.pool)
            if store is None or access.endpoint not in (None, store.endpoint):
                raise _not_checked("Its server is not that of a store which the plan could open.")
            return _is_in_bucket(address, store)

        def is_approved(place: Address) -> bool:
            alike = (each for each in self.approved if each.endpoint == access.endpoint)
            return any(place.is_within(parse_prefix(each.prefix)) for each in alike)

        if not (is_approved(address) or (address.scheme == "hf" and not access.endpoint)):
            raise _not_checked("No resource in the cluster names its server yet.")
        if address.scheme == "hf":
            return _is_on_hub(address, access.endpoint)
        return _is_on_web(address, is_approved)


def _not_checked(cause: str) -> Refusal:
    return Refusal("SourceNotChecked", cause)


def _is_in_bucket(address: Address, connection: Connection) -> bool:
    keys = (each.key for each in Bucket(address.root, connection, _SECONDS).objects(address.path))
    try:
        return any(_is_within(key, address.path) for key in keys)
    except NotFound:
        return False


def _is_on_hub(address: Address, endpoint: str | None) -> bool:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise _not_checked("HF_HUB_OFFLINE is set.")
    hub = (endpoint or os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    if not hub.startswith("https://"):
        raise _not_checked(f"Only a Job reads {hub}, which has no TLS.")
    revision = f"/revision/{quote(address.revision, safe='')}" if address.revision else ""
    url, host = f"{hub}/api/models/{address.root}{revision}", parse_address(hub).root
    with web.get(url, str(address), may_follow=lambda place: place.root == host) as response:
        # Without a token, the Hub answers 401 for a repository that does not exist.
        if response.status in (401, 404):
            return False
        web.require_success(response, str(address))
        try:
            files = json.loads(response.read(_LARGEST_LISTING))["siblings"]
            return any(_is_within(each["rfilename"], address.path) for each in files)
        except (ValueError, LookupError, TypeError) as error:
            raise _not_checked(f"{hub} does not answer as the Hub does.") from error


def _is_on_web(address: Address, may_follow: Callable[[Address], bool]) -> bool:
    url = str(address) + (address.query and f"?{address.query}")
    with web.get(url, str(address), may_follow=may_follow) as response:
        if response.status in (404, 410):
            return False
        web.require_success(response, str(address))
        return True


def _is_within(name: str, path: str) -> bool:
    return not path or f"{name}/".startswith(f"{path}/")
