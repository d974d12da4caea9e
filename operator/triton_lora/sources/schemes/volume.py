"""pvc://: a claim that the Job has mounted, and that other teams may keep files on too."""

from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from triton_lora.api.addresses import Address
from triton_lora.errors import Refusal
from triton_lora.sources.folders import Folder, real_path
from triton_lora.sources.origin import Transfer


class VolumeFolder(Folder):
    def __init__(self, address: Address, transfer: Transfer) -> None:
        if transfer.access.volume is None:
            raise Refusal(
                "InvalidSource",
                f"{address} can be read only in a cluster, where a Job mounts the claim: "
                "give the path of a local copy.",
            )
        self._address = address
        self._access = transfer.access
        self._volume = real_path(transfer.access.volume)
        path = self._volume / address.path
        self._require(path, str(address))
        super().__init__(path, transfer)

    def _may_read(self, path: Path) -> bool:
        real = real_path(path)
        if not real.is_relative_to(self._volume):
            return False
        place = replace(self._address, path="/".join(real.relative_to(self._volume).parts))
        return self._access.permits(place, self._address)

    def _open(self, name: str) -> BinaryIO:
        place = f"{name} in {self._address}"
        self._require(self._files[name], place)
        file = super()._open(name)
        try:
            # Whoever writes to the volume can swap in a link at any moment, so ask the kernel
            # which file it has really opened.
            self._require(Path(f"/proc/self/fd/{file.fileno()}"), place)
        except Refusal:
            file.close()
            raise
        return file

    def _require(self, path: Path, place: str) -> None:
        if not self._may_read(path):
            raise Refusal(
                "SourceNotAllowed",
                f"{place} is a link that leads outside the allowed path: "
                "replace it with the files themselves.",
            )
