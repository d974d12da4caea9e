"""A suspended adapter takes up no new revision, and starts no Job to look for one."""

from triton_lora.api.adapter import AdapterStatus
from triton_lora.decide.resolve import Resolution
from triton_lora.decide.stages import stop_clock
from triton_lora.decide.state import State

_SUSPENDED = State("progressing", "Suspended", "The rollout waits until spec.suspend is removed.")


def suspend(stored: AdapterStatus, resolution: Resolution) -> Resolution:
    """`resolution` is what would happen otherwise, and is used only where that is nothing."""
    status = resolution.status
    if resolution.pending or status.under_way or stored.under_way:
        frozen = stored.model_copy(update={"pool": status.pool})
        return Resolution(stop_clock(frozen), _SUSPENDED)
    return Resolution(status)
