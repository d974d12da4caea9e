"""Whether an adapter keeps a replica out of the pool's traffic.

A restarted Triton is empty and calls itself ready. So its readiness probe asks for our readiness
model, which is loaded once the replica serves what the others serve.
"""

from triton_lora.api.adapter import LoraAdapter
from triton_lora.decide.observation import PoolView, ReplicaView


def holds_back(adapter: LoraAdapter, replica: ReplicaView, pool: PoolView) -> bool:
    status = adapter.status
    # A placed adapter is called through its own Service.
    if adapter.metadata.deletion_timestamp or status.placement is not None:
        return False
    served_elsewhere = any(
        adapter.name in other.serves
        for other in pool.replicas
        if other.in_service and other.pod != replica.pod
    )
    candidate = status.under_way
    if status.current is None:
        # Wait only for a first rollout in mid-switch. Any other model of this name is not ours.
        return served_elsewhere and candidate is not None
    # Go by the adapter's status, since a loaded alias may not be verified yet.
    report = next((e for e in status.replicas if e.incarnation == replica.incarnation), None)
    state = report and report.state
    if report and state == "Serving" and adapter.name in replica.serves:
        good = [each.id for each in (status.current, candidate) if each]
        return served_elsewhere and report.revision not in good
    # An adapter that is broken everywhere must not take the others down with it.
    return served_elsewhere or state not in ("Failed", "AwaitingBuild", "NoRoom")
