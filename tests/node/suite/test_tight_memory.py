import pytest

from tests.e2e.cluster import eventually
from tests.node.suite.cluster import answered
from triton_lora.sandbox.session import has_settled


@pytest.fixture
def room_for_one_copy(cluster):
    """The base says that a revision takes 1Gi."""
    before = cluster.kubectl.get("tritonpool/triton")["spec"].get("memoryBudgets")
    cluster.patch("tritonpool/triton", memoryBudgets=[{"size": "1.5Gi"}])
    yield
    cluster.patch("tritonpool/triton", memoryBudgets=before)


@pytest.mark.usefixtures("room_for_one_copy")
@pytest.mark.parametrize(
    ("name", "service", "spec"),
    [("tight", "lora-tight", {"replicas": 2}), ("everywhere", "triton", {})],
    ids=["placed", "through the pool's Service"],
)
def test_a_swap_without_room_for_two_copies_fails_no_request(
    cluster, old, new, name, service, spec
):
    cluster.serve(name, old, **spec)
    pods, most_copies, fewest_endpoints = cluster.pods(), 0, len(cluster.endpoints(service))
    at_first = fewest_endpoints

    def has_ended():
        nonlocal most_copies, fewest_endpoints
        copies = (len(answered(address, name).keys() - {name}) for address in pods.values())
        most_copies = max(most_copies, *copies)
        ready = sum(each["ready"] for each in cluster.endpoints(service).values())
        fewest_endpoints = min(fewest_endpoints, ready)
        return has_settled(cluster.kubectl.get(f"lora/{name}"))

    with cluster.clients(service, name, old, new) as clients:
        cluster.apply(name, new, **spec)
        eventually(has_ended, seconds=400)
        cluster.ready(name)
        assert clients.come_to_get_only(new)

    assert most_copies == 1
    assert fewest_endpoints == at_first - 1
