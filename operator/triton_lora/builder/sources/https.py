"""https://: one file or archive, since the web has no listings."""

from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from triton_lora.api.addresses import Address
from triton_lora.builder.sources import web
from triton_lora.builder.sources.filetypes import file_type
from triton_lora.builder.sources.folders import Scratch
from triton_lora.builder.sources.origin import Origin, Transfer
from triton_lora.builder.sources.selection import ADAPTER_CONFIG, companions
from triton_lora.errors import Refusal


def download_file(address: Address, transfer: Transfer) -> Origin:
    folder, slash, name = address.path.rpartition("/")
    name = unquote(name)
    wants_config = ADAPTER_CONFIG in companions(name, transfer.kind)
    # Any other name says nothing that the content does not, and could pass for a companion's.
    name = name if wants_config else "download"
    files = {name: _download(address, transfer)}
    config = replace(address, path=folder + slash + ADAPTER_CONFIG, query="")
    if wants_config and transfer.access.permits(config, address):
        try:
            files[ADAPTER_CONFIG] = _download(config, transfer)
        except Refusal as refusal:
            # Object stores deny what they do not have. No other failure may change the digest.
            if refusal.reason not in ("SourceNotFound", "SourceDenied"):
                raise
    return Scratch(files, named=name)


def _download(address: Address, transfer: Transfer) -> Path:
    access, place = transfer.access, str(address)
    with web.get(
        place + (address.query and f"?{address.query}"),
        place,
        may_follow=lambda target: access.permits(target, address),
        authorization=web.bearer_authorization(access.token) or web.basic_authorization(access),
    ) as response:
        web.require_success(response, place)
        transfer.expect(response.length_remaining or 0)
        path = web.save(response, transfer)
    if file_type(path) == "html":
        raise Refusal(
            "SourceNotFound",
            f"{place} is an HTML page, not a file: give the direct download link, "
            "with credentials if the page is a login.",
        )
    return path
