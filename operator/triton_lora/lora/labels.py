"""The names of a classifier's labels. PEFT does not save them with the head."""

import re
from typing import NamedTuple

from triton_lora.api.model import Json
from triton_lora.lora.formats.files import read_json
from triton_lora.lora.plan import MergePlan

_NUMBER = re.compile(r"-?[0-9]{1,18}")


class Labels(NamedTuple):
    by_number: Json
    """The `id2label` of config.json."""
    problem_type: str | None

    @property
    def names(self) -> list[str]:
        """The names in the order of the logits, whatever their order in the file."""
        return [str(self.by_number[number]) for number in sorted(self.by_number, key=int)]


def trained_config(plan: MergePlan) -> Json:
    path = plan.companion("config.json")
    return read_json(path, "CorruptAdapter") if path else {}


def labels_of(base: Json, plan: MergePlan, count: int) -> Labels:
    """Returns the `count` labels of the adapter's config.json, or else those of the base's."""
    labels = Labels({str(index): f"LABEL_{index}" for index in range(count)}, None)
    for source in (base, trained_config(plan)):
        problem_type = source.get("problem_type")
        if not isinstance(found := source.get("id2label"), dict):
            # transformers does not save its default, which is two labels without names.
            if source.get("num_labels", 2) == count and problem_type:
                labels = labels._replace(problem_type=problem_type)
        elif len(found) == count and all(map(_NUMBER.fullmatch, found)):
            labels = Labels(found, problem_type)
    return labels
