import pytest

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
    [
        pytest.param("tight", "lora-tight", {"replicas": 2}, marks=pytest.mark.release),
        ("everywhere", "triton", {}),
    ],
    ids=["placed", "through the pool's Service"],
)
def test_a_rollout_without_room_for_two_copies_fails_no_request(
    cluster, old, new, name, service, spec
):
    cluster.serve(name, old, **spec)
    pods, copies, ready = cluster.pods(), set(), set()

    with cluster.clients(service, name, old, new) as clients:
        cluster.apply(name, new, **spec)
        # Every load, unload and drain changes the status.
        for adapter in cluster.watch(f"lora/{name}", seconds=480):
            copies |= {len(answered(at, name).keys() - {name}) for at in pods.values()}
            ready.add(sum(each["ready"] for each in cluster.endpoints(service).values()))
            if has_settled(adapter):
                break
        cluster.ready(name)
        assert clients.come_to_get_only(new)

    assert max(copies) == 1
    assert min(ready) == spec.get("replicas", len(pods)) - 1
