"""A stored base whose tensors are downloaded one by one, for a Job that compares one or two.

Part of a file cannot be checked against its digest, so no artifact is ever built from these.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from triton_lora.errors import Refusal
from triton_lora.identity.manifests import Bundle, StoredFile
from triton_lora.lora.base.checkpoint import BaseIndex, Checkpoint
from triton_lora.lora.formats.files import open_weights
from triton_lora.lora.formats.tensors import MAX_HEADER_BYTES, StoredTensor
from triton_lora.store.model_store import ModelStore
from triton_lora.store.objects import NotFound


@dataclass(frozen=True, kw_only=True)
class _LazyTensor(StoredTensor):
    download: Callable[[str], StoredTensor]

    def stored_rows(self, start: int, stop: int) -> NDArray[Any]:
        return self.download(self.name).stored_rows(start, stop)


@dataclass
class SingleTensors:
    store: ModelStore
    bundle: Bundle
    index: BaseIndex
    folder: Path
    whole: Callable[[], Checkpoint]
    """Downloads everything, for a pickle or a 4-bit weight, which is not one range of bytes."""

    def checkpoint(self) -> Checkpoint:
        download = cache(self._download)
        tensors: dict[str, StoredTensor] = {
            name: _LazyTensor(name, self.folder, 0, each.dtype, each.shape, download=download)
            for name, each in self.index.tensors.items()
        }
        return Checkpoint(self.folder, self.index.config, tensors)

    def _download(self, name: str) -> StoredTensor:
        # The whole download also says which file is missing or damaged, and what to do.
        with suppress(NotFound, Refusal):
            if tensor := self._download_alone(name):
                return tensor
        return self.whole().tensors[name]

    def _download_alone(self, name: str) -> StoredTensor | None:
        wanted, (file, tensor) = self.index.tensors[name], self._headers.get(name, (None, None))
        if not (file and tensor) or (tensor.dtype, tensor.shape) != (wanted.dtype, wanted.shape):
            return None
        self._fill(tensor.path, file, tensor.offset, tensor.nbytes)
        return tensor

    @cached_property
    def _headers(self) -> dict[str, tuple[StoredFile, StoredTensor]]:
        """Finds each tensor, by downloading only the header of each file into a sparse copy."""
        self.folder.mkdir(exist_ok=True)
        found: dict[str, tuple[StoredFile, StoredTensor]] = {}
        for number, (name, file) in enumerate(sorted(self.bundle.files.items())):
            if name.endswith(".safetensors") and "/" not in name and "adapter" not in name:
                path = self.folder / f"{number}.safetensors"
                with path.open("wb") as sparse:
                    sparse.truncate(file.size)
                length = int.from_bytes(b"".join(self.store.read_range(file.key, 0, 8)), "little")
                self._fill(path, file, 0, 8 + min(length, MAX_HEADER_BYTES))
                tensors = open_weights(path, "StoreCorrupt").tensors
                found |= {each: (file, tensor) for each, tensor in tensors.items()}
        return found

    def _fill(self, path: Path, file: StoredFile, start: int, count: int) -> None:
        with path.open("r+b") as sparse:
            sparse.seek(start)
            sparse.writelines(self.store.read_range(file.key, start, count))
