"""An adapter's rollout settings, with the gaps filled from its base and from the defaults."""

from dataclasses import dataclass
from datetime import timedelta

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.model import parse_duration
from triton_lora.api.rollout import RolloutSpec, RolloutStep


@dataclass(frozen=True)
class Policy:
    steps: list[RolloutStep]
    deadline: timedelta
    rollback_window: timedelta
    allow_interface_change: bool
    allow_downtime: bool
    drain_quiet_period: timedelta
    drain_timeout: timedelta
    load_all_at_once: bool


def policy_of(adapter: LoraAdapter, base: BaseModel | None) -> Policy:
    inherited = base.spec.rollout.to_json() if base and base.spec.rollout else {}
    spec = RolloutSpec.model_validate(inherited | adapter.spec.rollout.to_json())
    return Policy(
        steps=spec.steps or [],
        # Time for two of the slowest loads, since one replica loads before the others.
        deadline=parse_duration(spec.deadline or "1h"),
        rollback_window=parse_duration(spec.rollback_window or "5m"),
        allow_interface_change=bool(spec.allow_interface_change),
        allow_downtime=bool(spec.allow_downtime),
        drain_quiet_period=parse_duration(spec.drain_quiet_period or "10s"),
        drain_timeout=parse_duration(spec.drain_timeout or "5m"),
        load_all_at_once=base is not None and base.spec.load_all_at_once,
    )
