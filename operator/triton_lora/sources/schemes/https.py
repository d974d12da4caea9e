"""https://: one file or archive, since the web has no listings."""

import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from triton_lora.api.addresses import Address, hub_address_of
from triton_lora.errors import Refusal
from triton_lora.lora.extra_files.sentence_modules import MODULES, SETTINGS
from triton_lora.lora.layouts.folders import PEFT_CONFIG, TRAINED_STATE
from triton_lora.sources.filetypes import file_type
from triton_lora.sources.folders import Scratch
from triton_lora.sources.origin import MIB, Origin, Transfer
from triton_lora.sources.schemes import web
from triton_lora.sources.selection import WITH_ADAPTER, module_neighbours, stands_for_folder

_HUB_DOWNLOAD = re.compile(r"([^/]+/){1,2}resolve/[^/]+/.+")


def download_file(address: Address, transfer: Transfer) -> Origin:
    if (meant := hub_address_of(address)) and not _HUB_DOWNLOAD.fullmatch(address.path):
        raise Refusal(
            "InvalidSource", f"{address} is a web page of Hugging Face. Write it as {meant}."
        )
    folder, slash, name = address.path.rpartition("/")
    name = unquote(name)
    is_peft_file = stands_for_folder(name, transfer.kind)
    # Any other name tells nothing that the content does not, and could clash with a neighbour's.
    name = name if is_peft_file else "download"
    files = {name: _download(address, transfer)}

    def ask_for(*names: str) -> None:
        for each in names:
            neighbour = replace(address, path=folder + slash + each, query="")
            if transfer.access.permits(neighbour, address):
                try:
                    files[each] = _download(neighbour, transfer)
                except Refusal as refusal:
                    # Object stores answer "denied" for a missing file. Any other failure must not
                    # be skipped, or it would change the digest.
                    if refusal.reason not in ("SourceNotFound", "SourceDenied"):
                        raise

    if is_peft_file:
        ask_for(PEFT_CONFIG)
    if PEFT_CONFIG in files:
        ask_for(*(each for each in WITH_ADAPTER if each not in files), *TRAINED_STATE, MODULES)
    if MODULES in files:
        ask_for(*SETTINGS, *module_neighbours(files[MODULES], transfer))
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
        path = transfer.save(response.stream(MIB))
    if file_type(path) == "html":
        raise Refusal(
            "SourceNotFound",
            f"{place} is an HTML page, not a file: give the direct download link, "
            "with credentials if the page is a login.",
        )
    return path
