"""What to unload for a deleted adapter, and when its finalizer may go."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.model import Json
from triton_lora.decide.observation import ReplicaView
from triton_lora.decide.replicas import is_replica
from triton_lora.identity.names import adapter_of, trial_alias

_PATIENCE = timedelta(seconds=30)


@dataclass(frozen=True)
class Deletion:
    """A deletion that may end, with its Event."""

    reason: str
    message: str
    skipped: Sequence[str] = ()
    """The pods that did not answer. They unload the adapter when they do."""


def unloads(adapter: LoraAdapter) -> bool:
    return adapter.spec.deletion_policy != "Orphan"


def pods_to_unload(
    adapter: LoraAdapter, recorded: Mapping[str, Json | None], replicas: Iterable[ReplicaView]
) -> dict[str, str]:
    """Returns their addresses by name. `recorded` has the pods in status, as they are now."""
    addresses = {}
    for report in adapter.status.replicas:
        pod = recorded.get(report.pod)
        # The address may have gone to another Triton since.
        is_same = pod and is_replica(pod) and report.incarnation.startswith(pod["metadata"]["uid"])
        if is_same and report.revision:
            addresses[report.pod] = report.address
    for replica in replicas:
        # One that has never answered, and gets no traffic, was never given anything.
        if replica.address and (replica.controllable or replica.serves or replica.pod_ready):
            addresses[replica.pod] = replica.address
    return addresses


def models_to_unload(name: str, loaded: Iterable[str], is_name_foreign: bool) -> list[str]:
    """In order: the aliases go before their targets."""
    aliases = [trial_alias(name)] if is_name_foreign else [name, trial_alias(name)]
    return aliases + sorted(each for each in loaded if each != name == adapter_of(each))


def models_that_may_be_loading(adapter: LoraAdapter, abandoned: Iterable[str]) -> set[str]:
    """Triton's statistics leave these out, and an unload waits for their load."""
    revisions = filter(None, (adapter.status.candidate, adapter.status.current))
    return {*abandoned, *(each.model for one in revisions for each in one.builds if each.model)}


def decide_deletion(adapter: LoraAdapter, left: Sequence[str], now: datetime) -> Deletion | None:
    """`left` has the pods that may still hold something. Returns None to try them again."""
    if not unloads(adapter):
        return Deletion("Orphaned", "The running pods keep the model until they restart.")
    if not left:
        return Deletion("Removed", "No replica holds the adapter any more.")
    assert adapter.metadata.deletion_timestamp
    if now - adapter.metadata.deletion_timestamp < _PATIENCE:
        return None
    message = f"Gave up on {', '.join(left)}: the models stay there until it answers again."
    return Deletion("UnloadSkipped", message, left)
