import pytest

from tests.docs import reference
from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel


def test_the_committed_pages_are_current():
    stale = [path.name for path, text in reference.pages() if path.read_text() != text]
    assert stale == [], "run `make generate`"


@pytest.mark.parametrize(
    ("kind", "start"),
    [
        (LoraAdapter, "| `baseModel` | [name](resources.md#types) | required |  |"),
        (LoraAdapter, "| `scale` | number | `1.0` | -100 to 100 |"),
        (LoraAdapter, "| `alpha` | number |  | above 0, up to 65,536 |"),
        (LoraAdapter, "| `deletionPolicy` | `Delete`, `Retain`, `Orphan` | `Delete` |"),
        (LoraAdapter, "| `steps[].analysis.minRequests` | integer | `100` |"),
        (LoraAdapter, "| `readyReplicas` | integer | The number"),
        (BaseModel, "| `dynamicBatching.enabled` | boolean | `true` |"),
        (
            BaseModel,
            "| `dynamicBatching.preferredBatchSizes` | list of integer |  "
            "| up to 16 items; each 1 to 4,096 |",
        ),
    ],
)
def test_a_row_has_the_type_the_default_and_the_limits(kind, start):
    assert f"\n{start}" in reference.describe(kind)
