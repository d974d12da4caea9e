"""Switches the same files on the same replicas by gRPC calls, without the operator."""

import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.parts.swaps_tally import Tally
from tests.e2e.cluster import Cluster, Version, triton_at
from triton_lora.api.serving import ServingSettings
from triton_lora.identity import layout
from triton_lora.identity.manifests import Artifact
from triton_lora.triton.config import model_config_text

_NAME = "manual"
# Triton takes a file for changed only if it was written in a later second.
_PAUSE_SECONDS = 1.0


def compare(
    cluster: Cluster, versions: list[Version], switches: int
) -> Iterator[tuple[str, Tally]]:
    """Each method overwrites the model's files in the store, then goes from replica to replica."""
    hosts, artifacts = cluster.hosts(), _artifacts(cluster, versions)

    def overwrite(version: Version) -> None:
        for name, file in artifacts[version.name].files.items():
            cluster.store.copy(f"triton/{file.key}", f"triton/{layout.model_file_key(_NAME, name)}")

    signature = artifacts[versions[0].name].signature
    config = model_config_text(_NAME, "onnxruntime", signature, ServingSettings())
    cluster.store.write(f"triton/{layout.config_key(_NAME)}", config.encode())
    with ExitStack() as clients:
        replicas = [clients.enter_context(triton_at(host)) for host in hosts]
        overwrite(versions[-1])
        for triton in replicas:
            triton.load_model(_NAME)
        coming = itertools.cycle(versions)
        for title, unloads in (("Unload, then load", True), ("Triton's plain reload", False)):
            with cluster.traffic(_NAME, *versions) as traffic:
                tally = Tally(traffic)
                for version in itertools.islice(coming, switches // len(hosts)):
                    time.sleep(_PAUSE_SECONDS)
                    start = time.monotonic()
                    overwrite(version)
                    for triton in replicas:
                        if unloads:
                            triton.unload_model(_NAME)
                        triton.load_model(_NAME)
                    tally.confirm(version, (start, time.monotonic()), len(hosts))
            yield title, tally
        for triton in replicas:
            triton.unload_model(_NAME)


def _artifacts(cluster: Cluster, versions: list[Version]) -> dict[str, Artifact]:
    """Returns each version's artifact, from an adapter that has served them all."""
    history = cluster.kubectl.get("lora")["items"][0]["status"]["history"]
    stored = {each["upload"]: each for each in cluster.artifacts().values()}
    uploads = {each["source"]: each["builds"][0]["upload"] for each in history}
    return {e.name: Artifact.model_validate(stored[uploads[e.uri]]) for e in versions}
