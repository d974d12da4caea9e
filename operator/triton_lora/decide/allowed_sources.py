"""What someone who may write only a LoraAdapter can make a Job read, and with which credentials."""

from triton_lora.api.addresses import parse_address, parse_prefix
from triton_lora.api.base_model import BaseModel
from triton_lora.api.pool import StoreSpec
from triton_lora.api.sources import AllowedSource, Source, SourceAccess
from triton_lora.artifacts.jobs import Fetch
from triton_lora.errors import Refusal

_DEFAULT = (AllowedSource(prefix="hf://"), AllowedSource(prefix="s3://"))


def permitted_fetch(source: Source, base: BaseModel, store: StoreSpec) -> Fetch:
    address = parse_address(source.uri)
    allowed = _DEFAULT if base.spec.allowed_sources is None else base.spec.allowed_sources
    prefixes = [(parse_prefix(entry.prefix), entry) for entry in allowed]
    matches = [(prefix, entry) for prefix, entry in prefixes if address.is_within(prefix)]
    if not matches:
        listed = ", ".join(entry.prefix for entry in allowed) or "nothing"
        raise Refusal(
            "SourceNotAllowed",
            f"The BaseModel {base.name} allows {listed}, and this source lies outside: move the "
            "adapter, or ask an admin to add its prefix to spec.allowedSources.",
        )
    _, entry = max(matches, key=lambda match: (len(match[0].segments), bool(match[0].revision)))

    store_address = parse_address(store.uri)
    if address.is_within(store_address) or store_address.is_within(address):
        raise Refusal(
            "SourceNotAllowed",
            f"{source.uri} overlaps the model store {store.uri}, which holds other people's "
            "models: keep adapters in another bucket or prefix.",
        )
    return Fetch(
        source=Source(uri=source.uri, digest=source.digest),
        access=SourceAccess(
            secret_ref=entry.secret_ref, endpoint=entry.endpoint, region=entry.region
        ),
        allowed=[entry.prefix for entry in allowed],
    )
