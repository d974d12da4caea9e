"""Which sources a LoraAdapter may name, and which credentials its Job gets for them."""

import json
from collections.abc import Sequence

from triton_lora.api.addresses import Address, hub_address_of, parse_address, parse_prefix
from triton_lora.api.base_model import BaseModel
from triton_lora.api.pool import TritonPool
from triton_lora.api.sources import AllowedSource, Source, SourceAccess
from triton_lora.errors import Refusal
from triton_lora.identity.jobs import Fetch

NOT_ALLOWED = "SourceNotAllowed"
# The Hub is read anonymously. s3:// would be read with the store's keys or the Job's identity.
_DEFAULT = (AllowedSource(prefix="hf://"),)


class CredentialsWithheld(Refusal):
    """An s3:// source was named, but no admin has allowed any. Stored revisions stay in use."""


def permitted_fetch(source: Source, base: BaseModel, pool: TritonPool) -> Fetch:
    """Returns how to fetch the source, or refuses it. A BaseModel's list replaces its pool's."""
    address, store = parse_address(source.uri), parse_address(pool.spec.store.uri)
    if address.is_within(store) or store.is_within(address):
        raise Refusal(
            NOT_ALLOWED,
            f"{source.uri} overlaps the model store {pool.spec.store.uri}, which holds other "
            "people's models: keep adapters in another bucket or prefix.",
        )

    owner = pool if base.spec.allowed_sources is None else base
    place, listed = f"the {owner.kind} {owner.name}", owner.spec.allowed_sources
    allowed = _DEFAULT if listed is None else listed
    prefixes = [(_prefix_of(entry, place), entry) for entry in allowed]
    matches = [(prefix, entry) for prefix, entry in prefixes if address.is_within(prefix)]
    if not matches and (meant := hub_address_of(address)):
        message = f"{address} is a web address of Hugging Face. Write it as {meant}."
        raise Refusal(NOT_ALLOWED, message)
    if not matches:
        refusal = CredentialsWithheld if listed is None and address.scheme == "s3" else Refusal
        raise refusal(NOT_ALLOWED, _advice(address, place, listed, owner is pool))
    _, entry = max(matches, key=lambda match: (len(match[0].segments), bool(match[0].revision)))
    return Fetch(
        source=Source(uri=source.uri, digest=source.digest),
        access=SourceAccess(
            secret_ref=entry.secret_ref, endpoint=entry.endpoint, region=entry.region
        ),
        allowed=[entry.prefix for entry in allowed],
    )


def fetch_of(source: Source, base: BaseModel, pool: TritonPool) -> Fetch:
    """Like `permitted_fetch`, but if credentials are withheld it allows no prefix instead."""
    try:
        return permitted_fetch(source, base, pool)
    except CredentialsWithheld:
        named = Source(uri=source.uri, digest=source.digest)
        return Fetch(source=named, access=SourceAccess(), allowed=[])


def _prefix_of(entry: AllowedSource, place: str) -> Address:
    try:
        return parse_prefix(entry.prefix)
    except Refusal as refusal:
        message = f"In spec.allowedSources of {place}: {refusal.message}"
        raise Refusal(refusal.reason, message) from refusal


def _advice(
    address: Address, place: str, listed: Sequence[AllowedSource] | None, is_pool: bool
) -> str:
    folder = "/".join(address.segments[:-1] or address.segments)
    entry = f"{{prefix: {json.dumps(f'{address.scheme}://{folder}/', ensure_ascii=False)}}}"
    if listed is None:
        # A list replaces the default, so the line repeats it.
        allows = "only public hf:// repositories"
        change = f'`allowedSources: [{{prefix: "hf://"}}, {entry}]` to its spec'
    else:
        allows = ", ".join(each.prefix for each in listed) or "nothing"
        change = f"`- {entry}` to its spec.allowedSources"
    chart = ", or to the values of its chart" if is_pool else ""
    return f"This source is not allowed: {place} allows {allows}. An admin can add {change}{chart}."
