"""A Job that was denied access runs again when one of its Secrets changes."""

from triton_lora.api.adapter import AdapterStatus
from triton_lora.api.base_model import BaseModel, BaseModelStatus
from triton_lora.api.pool import PoolSpec

_DENIED = ("SourceDenied", "CredentialsMissing")


def secrets_of(base: BaseModel, pool: PoolSpec) -> set[str]:
    """Returns the Secrets that the Jobs of this base and of its adapters may be given."""
    allowed = (*(base.spec.allowed_sources or ()), *(pool.allowed_sources or ()))
    references = (
        pool.store.secret_ref,
        base.spec.source.secret_ref,
        *(e.secret_ref for e in allowed),
    )
    return {each.name for each in references if each}


def has_new_credentials(status: AdapterStatus | BaseModelStatus, secrets: str | None) -> bool:
    """Whether the attempt was denied access, and the Secrets have changed since it began."""
    is_denied = status.failure is not None and status.failure.reason in _DENIED
    return is_denied and secrets not in (None, status.secrets)
