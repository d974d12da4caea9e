"""STAND-IN for kstatus, by which Flux and Helm wait: its rules for a custom resource, in order."""


def kstatus(resource):
    metadata, status = resource["metadata"], resource.get("status", {})
    if metadata.get("deletionTimestamp"):
        return "Terminating"
    if status.get("observedGeneration", metadata["generation"]) != metadata["generation"]:
        return "InProgress"
    conditions = [(each["type"], each["status"]) for each in status.get("conditions", [])]
    verdicts = {("Reconciling", "True"): "InProgress", ("Stalled", "True"): "Failed"}
    if found := next(filter(None, map(verdicts.get, conditions)), None):
        return found
    return "Current" if dict(conditions).get("Ready", "True") == "True" else "InProgress"
