"""Label selectors, for the API server's queries and for matching a watched pod."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from triton_lora.api.model import Model, checked_by
from triton_lora.errors import Refusal

_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = re.compile(rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_NAME}")

LabelValue = Annotated[str, Field(max_length=63, pattern=rf"^({_NAME})?$")]


class Requirement(Model):
    model_config = checked_by(
        "(self.operator in ['In', 'NotIn']) == (size(self.values) > 0)",
        "In and NotIn need values; Exists and DoesNotExist take none",
    )

    key: Annotated[str, Field(max_length=317)]
    """The label's key."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How the label relates to `values`."""
    values: Annotated[list[LabelValue], Field(max_length=32)] = []
    """The values for In and NotIn."""

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))

    def query(self) -> str:
        if not _KEY.fullmatch(self.key):
            raise Refusal("InvalidSelector", f"{self.key!r} is no label key: fix spec.selector.")
        if self.values:
            return f"{self.key} {self.operator.lower()} ({','.join(self.values)})"
        return self.key if self.operator == "Exists" else f"!{self.key}"


class LabelSelector(Model):
    model_config = checked_by(
        "size(self.matchLabels) + size(self.matchExpressions) > 0",
        "an empty selector would match every pod: give the labels of the Triton pods",
    )

    match_labels: Annotated[dict[str, LabelValue], Field(max_length=32)] = {}
    """Labels that a pod must have."""
    match_expressions: Annotated[list[Requirement], Field(max_length=32)] = []
    """Further requirements, all of which a pod must meet."""

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(requirement.matches(labels) for requirement in self._requirements())

    def query(self) -> str:
        return ",".join(requirement.query() for requirement in self._requirements())

    def _requirements(self) -> list[Requirement]:
        equalities = [
            Requirement.model_construct(key=key, operator="In", values=[value])
            for key, value in self.match_labels.items()
        ]
        return equalities + self.match_expressions
