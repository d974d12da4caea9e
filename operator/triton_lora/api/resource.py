"""The base class of the custom resources."""

from typing import ClassVar

from triton_lora.api.conditions import Status
from triton_lora.api.model import API_VERSION, RETRY_ANNOTATION, Json, Metadata, Model


class Resource(Model):
    kind: ClassVar[str]
    plural: ClassVar[str]
    short_names: ClassVar[tuple[str, ...]] = ()
    scales: ClassVar[bool] = False
    # Names end up in the names and labels of Jobs.
    name_rules: ClassVar[tuple[tuple[str, str], ...]] = (
        (
            "size(self.metadata.name) <= 63 && !self.metadata.name.contains('.')",
            "the name must have at most 63 characters and no dot",
        ),
    )

    metadata: Metadata
    status: Status

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def namespace(self) -> str:
        return self.metadata.namespace

    @property
    def retry_token(self) -> str:
        return self.metadata.annotations.get(RETRY_ANNOTATION, "")

    @property
    def reference(self) -> Json:
        return {
            "apiVersion": API_VERSION,
            "kind": self.kind,
            "name": self.name,
            "uid": self.metadata.uid,
        }
