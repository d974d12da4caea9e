"""Fills in what an earlier release left out of an adapter's status, from what it did store."""

from triton_lora.api.adapter import AdapterReplica, AdapterStatus
from triton_lora.decide.revision.history import Served, undone_after
from triton_lora.decide.revision.rejections import bound_to


def completed(status: AdapterStatus) -> AdapterStatus:
    return _with_served(_with_undone(_with_bound_rejection(status)))


def _with_bound_rejection(status: AdapterStatus) -> AdapterStatus:
    rejection = status.rejection
    if rejection is None or rejection.adapter_digest:
        return status
    if rejected := next((e for e in status.revisions if e.id == rejection.revision), None):
        rejection = bound_to(rejection, rejected, status.current)
    elif entry := next((e for e in status.rollouts if e.revision == rejection.revision), None):
        rejection = rejection.replace(adapter_digest=entry.digest, adapter_source=entry.source)
    return status.replace(rejection=rejection)


def _with_undone(status: AdapterStatus) -> AdapterStatus:
    """Works out `undone` by replaying the log of rollouts from its oldest entry."""
    if status.current is None or status.current.undone is not None:
        return status
    known = {each.id: Served.of(each) for each in status.history}
    log = [each for each in reversed(status.rollouts) if each.outcome == "Succeeded"]
    first_served = {each.revision for each in log if not each.rollback}
    served, undone = [each for id, each in known.items() if id not in first_served], set[str]()
    for entry in log:
        if new := known.get(entry.revision):
            undone = undone_after(new, served, undone)
            served.insert(0, new)
    undone.discard(status.current.id)
    history = [each.replace(undone=each.id in undone) for each in status.history]
    return status.replace(history=history)


def _with_served(status: AdapterStatus) -> AdapterStatus:
    """Fills in `served` for canaries, which served the current revision until chosen."""
    if not (status.progress and status.current):
        return status
    canaries = {each.incarnation for each in status.progress.canaries}
    models = [build.model for build in status.current.builds if build.model]

    def complete(replica: AdapterReplica) -> AdapterReplica:
        is_due = replica.served is None and replica.revision and replica.incarnation in canaries
        return replica.replace(served=models) if is_due else replica

    return status.replace(replicas=list(map(complete, status.replicas)))
