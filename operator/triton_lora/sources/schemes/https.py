"""https://: one file or archive, since the web has no listings."""

import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from triton_lora.api.addresses import Address, hub_address_of
from triton_lora.errors import Refusal
from triton_lora.lora.beside.rope_settings import ROPE_KEYS
from triton_lora.lora.beside.sentence_modules import MODULES, SETTINGS
from triton_lora.lora.layouts.file_names import TRAINED_STATE
from triton_lora.sources.filetypes import file_type
from triton_lora.sources.folders import Scratch
from triton_lora.sources.limits import MAX_JSON_BYTES
from triton_lora.sources.origin import Origin, Transfer
from triton_lora.sources.schemes import web
from triton_lora.sources.selection import ADAPTER_CONFIG, module_neighbours, stands_for_folder

_CONFIG = "config.json"
_HUB_DOWNLOAD = re.compile(r"([^/]+/){1,2}resolve/[^/]+/.+")


def download_file(address: Address, transfer: Transfer) -> Origin:
    if (meant := hub_address_of(address)) and not _HUB_DOWNLOAD.fullmatch(address.path):
        raise Refusal(
            "InvalidSource", f"{address} is a web page of Hugging Face. Write it as {meant}."
        )
    folder, slash, name = address.path.rpartition("/")
    name = unquote(name)
    is_pefts = stands_for_folder(name, transfer.kind)
    # Any other name says nothing that the content does not, and could pass for a companion's.
    name = name if is_pefts else "download"
    files = {name: _download(address, transfer)}

    def ask_for(*names: str) -> None:
        for each in names:
            beside = replace(address, path=folder + slash + each, query="")
            if transfer.access.permits(beside, address):
                try:
                    files[each] = _download(beside, transfer)
                except Refusal as refusal:
                    # Object stores deny what they do not have. No other failure may change the
                    # digest.
                    if refusal.reason not in ("SourceNotFound", "SourceDenied"):
                        raise

    if is_pefts:
        ask_for(ADAPTER_CONFIG)
    if ADAPTER_CONFIG in files:
        ask_for(*TRAINED_STATE, MODULES, _CONFIG)
    if _CONFIG in files and not _has_rope_settings(files[_CONFIG]):
        del files[_CONFIG]
    if MODULES in files:
        ask_for(*SETTINGS, *module_neighbours(files[MODULES], transfer))
    return Scratch(files, named=name)


def _has_rope_settings(config: Path) -> bool:
    """An adapter is wrong without these. Any other config would only change a pinned digest."""
    with config.open("rb") as file:
        text = file.read(MAX_JSON_BYTES)
    return any(f'"{key}"'.encode() in text for key in ROPE_KEYS)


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
