"""The labels and annotations that the operator puts on its Jobs."""

from triton_lora.api.model import GROUP
from triton_lora.api.resource import Resource

JOB_LABEL = f"{GROUP}/step"
BASE_LABEL = f"{GROUP}/base-model"
TEMPLATE_ANNOTATION = f"{GROUP}/template"
JOB_UID_LABEL = "batch.kubernetes.io/controller-uid"


def claim_label(owner: Resource) -> str:
    return f"claims.{GROUP}/{owner.metadata.uid}"
