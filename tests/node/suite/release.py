"""The operator's Helm release, and two ways to take it away."""

import json
from contextlib import contextmanager
from functools import partial

from tests.e2e.cluster import eventually
from tests.node.installation import OPERATOR_CHART, OPERATOR_NAMESPACE, OPERATOR_RELEASE

# It runs in the operator's container, whose first process has the operator as its only child.
_FREEZE = """
import os, pathlib, signal
statuses = pathlib.Path("/proc").glob("[0-9]*/status")
(child,) = (each.parent.name for each in statuses if "\\nPPid:\\t1\\n" in each.read_text())
os.kill(int(child), signal.SIGSTOP)
"""


class OperatorRelease:
    def __init__(self, kubectl):
        self._kubectl = partial(kubectl, f"--namespace={OPERATOR_NAMESPACE}")
        self._helm = partial(self._kubectl, program="helm")

    def leader(self):
        """Its pod's name."""
        holder = ("get", f"lease/{OPERATOR_RELEASE}", "--output=jsonpath={.spec.holderIdentity}")
        return eventually(lambda: self._kubectl(*holder)).partition("_")[0]

    def kill_leader(self):
        """Frozen first, or it would use the kubelet's SIGTERM to hand its Lease over."""
        self._await_replicas()
        pod = self.leader()
        self._kubectl("exec", pod, "--", "python", "-c", _FREEZE)
        self._kubectl("delete", f"pod/{pod}", "--force", "--grace-period=0")
        return pod

    @contextmanager
    def uninstalled(self):
        values = self._helm("get", "values", OPERATOR_RELEASE, "--output=json")
        self._helm("uninstall", OPERATOR_RELEASE, "--wait")
        try:
            eventually(lambda: not json.loads(self._kubectl("get", "pods", "-ojson"))["items"])
            yield
        finally:
            self._helm("install", OPERATOR_RELEASE, str(OPERATOR_CHART), "--values=-", text=values)

    def _await_replicas(self):
        goal = "--for=jsonpath={.status.readyReplicas}=2"
        self._kubectl("wait", f"deployment/{OPERATOR_RELEASE}", goal, "--timeout=120s")
