"""Names a bundle that a resource needs the store to have."""

from typing import NamedTuple

from triton_lora.identity import layout
from triton_lora.identity.manifests import BundleKind


class Need(NamedTuple):
    kind: BundleKind
    key: str
    upload: str | None = None
    """Set if no other upload will do, since a model is named after this one."""

    @property
    def path(self) -> str:
        """Its place in the store, by which status and observations name it."""
        if self.upload:
            return layout.upload_folder(self.kind, self.key, self.upload)
        return layout.manifest_key(self.kind, self.key).rpartition("/")[0]
