"""The node's GPUs are pretended, TensorRT-RTX builds the engine, and no Triton here can load it."""

from tests.e2e.cluster import message, reason
from triton_lora.sandbox.session import has_settled


def offer_gpus(cluster, count):
    patch = f'{{"status": {{"allocatable": {{"nvidia.com/gpu": "{count}"}}}}}}'
    cluster.kubectl("patch", "node/sandbox", "--subresource=status", "--type=merge", "-p", patch)


def test_a_build_waits_for_a_gpu_and_stores_a_real_engine(cluster):
    engine = {"backend": "tensorrt", "precision": "fp16", "maxBatchSize": 8}
    cluster.kubectl.apply(cluster.base("gpu", task="text-classification", engine=engine))
    offer_gpus(cluster, 0)
    try:
        # A bad adapter is told so without one.
        assert (
            reason(cluster.settle("engine", "s3://adapters/none", base="gpu")) == "SourceNotFound"
        )
        cluster.kubectl.apply(cluster.adapter("engine", cluster.train().uri, base="gpu"))
        queued = cluster.until("lora/engine", lambda adapter: reason(adapter) == "Queued")
        assert "Insufficient nvidia.com/gpu" in message(queued)
    finally:
        offer_gpus(cluster, 2)

    adapter = cluster.until("lora/engine", has_settled)
    _, artifact = cluster.artifact_of(adapter)
    assert artifact["target"]["runtime"] == "tensorrt-rtx"
    assert list(artifact["files"]) == ["model.plan"]
    assert artifact["files"]["model.plan"]["size"] > 10_000
    assert reason(adapter, "Stalled") == "LoadFailed"
    assert "tensorrt" in message(adapter)
