"""The labels, annotations and finalizer that the operator puts on objects."""

from triton_lora.api.model import GROUP
from triton_lora.api.resource import Resource

FINALIZER = f"{GROUP}/unload"
JOB_LABEL = f"{GROUP}/step"
BASE_LABEL = f"{GROUP}/base-model"
ADAPTER_LABEL = f"{GROUP}/adapter"
TEMPLATE_ANNOTATION = f"{GROUP}/template"
OWNER_PREFIX = f"claims.{GROUP}/"
JOB_UID_LABEL = "batch.kubernetes.io/controller-uid"


def owner_label(owner: Resource) -> str:
    return OWNER_PREFIX + owner.metadata.uid
