"""A node's folder and addresses. Its network is its own, so they can be fixed."""

from tests.node.installation import ClusterState
from tests.node.machine.programs import Programs

NODE = "node"
API_SERVICE_ADDRESS = "10.96.0.1"


class NodeState(ClusterState):
    programs: Programs

    @property
    def pod_range(self):
        return f"{self.network}.0/24"
