"""The credentials that a Job's pod was given, as its clients take them."""

import os
from pathlib import Path

from triton_lora.api.addresses import parse_address, parse_prefix
from triton_lora.api.pool import StoreSpec
from triton_lora.errors import Refusal
from triton_lora.identity import jobs
from triton_lora.sources import Access
from triton_lora.store.s3 import Connection
from triton_lora.text import secret_text


def store_connection(store: StoreSpec) -> Connection:
    if store.secret_ref is None:
        return Connection(store.endpoint, store.region)
    values = _secret(jobs.secret_prefix("store"))
    return Connection.from_secret(store.endpoint, store.region, store.secret_ref.name, values)


def source_access(fetch: jobs.Fetch, store: StoreSpec, role: jobs.Role) -> Access:
    if fetch.allowed == []:
        raise Refusal(
            "SourceNotAllowed",
            "The store lacks these files, and their source is not allowed. An admin can add its "
            "prefix to the TritonPool's allowedSources.",
        )
    values, scheme = _secret(jobs.secret_prefix(role)), parse_address(fetch.source.uri).scheme
    volume = os.environ.get(jobs.volume_variable(role))
    return Access(
        s3=_s3_connection(fetch, store, values) if scheme == "s3" else None,
        endpoint=fetch.access.endpoint,
        token=values.get("HF_TOKEN") or values.get("token"),
        username=values.get("username"),
        password=values.get("password"),
        volume=Path(volume) if volume else None,
        allowed=None if fetch.allowed is None else tuple(map(parse_prefix, fetch.allowed)),
    )


def _s3_connection(fetch: jobs.Fetch, store: StoreSpec, values: dict[str, str]) -> Connection:
    access = fetch.access
    endpoint, region = access.endpoint or store.endpoint, access.region or store.region
    if access.secret_ref:
        return Connection.from_secret(endpoint, region, access.secret_ref.name, values)
    # The store's keys go to the store's server and to no other.
    if endpoint == store.endpoint:
        return store_connection(store.replace(region=region))
    return Connection(endpoint, region)


def _secret(prefix: str) -> dict[str, str]:
    given = {k.removeprefix(prefix): v for k, v in os.environ.items() if k.startswith(prefix)}
    values = {key: secret_text(os.fsencode(value)) for key, value in given.items()}
    if "password" in given:
        # A password may begin or end with a space, which `secret_text` would strip.
        values["password"] = given["password"].removeprefix("\ufeff").rstrip("\r\n")
    return values
