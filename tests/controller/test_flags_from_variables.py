"""Triton's flags count the same when the container's environment supplies their values."""

import pytest

from triton_lora.api.pool import PoolSpec
from triton_lora.controller.pools.access import Access
from triton_lora.decide.replicas import read_pod
from triton_lora.sidecar.client import SidecarLink

POOL = PoolSpec(selector={"matchLabels": {"app": "triton"}}, store={"uri": "s3://models/triton"})


def pod_with(flag, value, is_variable):
    container = {
        "name": "triton",
        "image": "tritonserver",
        "command": ["tritonserver", f"{flag}={'$(VALUE)' if is_variable else value}"],
        "env": [{"name": "VALUE", "value": value}],
        "resources": {"limits": {"nvidia.com/gpu": "1"}},
    }
    return {"metadata": {"name": "pod", "uid": "1"}, "spec": {"containers": [container]}}


@pytest.mark.parametrize("is_variable", [False, True])
def test_a_pod_that_reads_the_store_itself_is_not_asked_for_a_sidecar(is_variable):
    access = Access(sidecar=SidecarLink(8003, POOL.store.uri, (b"token",)))
    assert access.to(pod_with("--model-repository", POOL.store.uri, is_variable)).sidecar is None


@pytest.mark.parametrize("is_variable", [False, True])
def test_a_large_cuda_pool_is_taken_off_the_budget(is_variable):
    def budget(size):
        pod = pod_with("--cuda-memory-pool-byte-size", f"0:{size}", is_variable)
        return read_pod(pod, POOL, {"nvidia.com/gpu.memory": "24576"}).budget

    assert budget(2**29) - budget(2**31) == 2**31 - 2**29
