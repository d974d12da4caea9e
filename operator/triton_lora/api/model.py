"""What all resources share: camelCase on the wire, and the scalar types that need a schema."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer
from pydantic.alias_generators import to_camel

GROUP = "triton-lora.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

RETRY_ANNOTATION = f"{GROUP}/retry"

Json = dict[str, Any]


class Model(BaseModel):
    """The base of all API types. It ignores unknown fields, so a later release's objects parse."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        frozen=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with these fields changed. A mypy plugin checks their names and types."""
        if unknown := changes.keys() - type(self).__pydantic_fields__.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}")
        return self.model_copy(update=changes)

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def cel(*rules: tuple[str, str]) -> Json:
    """Returns the schema keywords for (rule, message) pairs that the API server enforces."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": text} for rule, text in rules]}


def checked_by(rule: str, message: str) -> ConfigDict:
    """Returns the config of a model whose fields must together meet a CEL rule."""
    return ConfigDict(json_schema_extra=cel((rule, message)))


@lru_cache(maxsize=256)
def _format_time(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


Time = Annotated[datetime, PlainSerializer(_format_time, when_used="json")]


def next_whole_second(time: datetime) -> datetime:
    """Rounds a time up. Status stores whole seconds, and storing a wait must not shorten it."""
    return time.replace(microsecond=0) + timedelta(seconds=time.microsecond > 0)


ObjectName = Annotated[
    str,
    Field(
        max_length=253, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
    ),
]

# Kept as text: pydantic's timedelta refuses the `30s` that Kubernetes users write.
DURATION_PATTERN = r"^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$"
Duration = Annotated[str, Field(min_length=2, pattern=DURATION_PATTERN)]


def duration_rule(comparison: str, message: str) -> Any:
    """Returns the annotation that bounds a Duration, such as by `> duration('0s')`."""
    return Field(max_length=18, json_schema_extra=cel((f"duration(self) {comparison}", message)))


def parse_duration(text: Duration) -> timedelta:
    seconds = {"h": 3600, "m": 60, "s": 1}
    parts = re.findall(r"([0-9]+)([hms])", text)
    return timedelta(seconds=sum(int(count) * seconds[unit] for count, unit in parts))


class Metadata(Model):
    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 1
    resource_version: str = ""
    creation_timestamp: Time | None = None
    deletion_timestamp: Time | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: list[str] = []


class SecretRef(Model):
    name: ObjectName
    """Name of a Secret in this namespace."""
