"""Runtime adapters on onnxruntime and real Triton, against the libraries that trained them."""

import json
import os
import re
import shutil
import subprocess
import sys

import accelerate
import numpy as np
import pytest
import yaml

from tests.e2e.cluster import INPUTS, eventually, message, reason, triton_at
from triton_lora.diffusers import use_triton
from triton_lora.errors import Refusal
from triton_lora.sandbox.demo.styles import STYLE_FILE, generate, toy_pipeline, write_style
from triton_lora.sandbox.session import has_settled, holds

RUNTIME = {"mode": "Runtime"}
NO_WINDOW = {"rollbackWindow": "0s"}


def shared_models(host, kind):
    with triton_at(host) as triton:
        models = triton.get_inference_statistics(client_timeout=10).model_stats
    return {each.name for each in models if each.name.startswith(f"triton-lora-{kind}-")}


def engine_of(adapter):
    return adapter["status"]["history"][0]["builds"][0]["engine"]["model"]


def loads_of(cluster, model):
    return len(re.findall(rf"successfully loaded '{model}'", cluster.triton_logs()))


def test_updates_a_bad_one_a_revert_and_a_change_of_mode_fail_no_request(cluster):
    v1, v2, hosts = cluster.shared(), cluster.shared(1), cluster.hosts()
    engine = engine_of(cluster.serve("styled", v1.uri, **RUNTIME))
    with cluster.traffic("styled", v1, v2) as traffic:
        jobs = len(cluster.jobs_created())
        updated = cluster.serve("styled", v2.uri, **RUNTIME)
        assert engine_of(updated) == engine
        assert "Building for" in cluster.log_of(updated["status"]["history"][0]["builds"][0])
        assert traffic.await_only(v2.name)
        assert len(cluster.jobs_created()) == jobs + 1

        two_heads = [{"source": {"uri": v1.uri}}]
        assert (
            reason(cluster.settle("styled", v2.uri, stack=two_heads, **RUNTIME)) == "StackConflict"
        )
        cluster.serve("styled", v1.uri, **RUNTIME)
        assert traffic.await_only(v1.name)
        assert len(cluster.jobs_created()) == jobs + 2
        assert loads_of(cluster, engine) == len(hosts)

        cluster.serve("styled", v2.uri, rollout=NO_WINDOW)
        assert traffic.await_only(v2.name)
        for kind in ("factors", "head", "engine"):
            eventually(lambda kind=kind: not any(shared_models(each, kind) for each in hosts))
    assert traffic.failures == []


@pytest.mark.release
def test_a_pool_that_reads_the_store_itself_repairs_restarts_and_cleans_up(cluster):
    v1, v2 = cluster.shared(), cluster.shared(1)
    pool = cluster.start_triton("direct", replicas=1)
    pool["spec"]["cleanup"] = {"gracePeriod": "0s"}
    cluster.kubectl.apply(pool, cluster.base("direct", pool="direct"))

    def folders():
        found = (each.key.split("/")[1] for each in cluster.store.objects("direct/triton-lora-"))
        return sorted(each.split("-")[2] for each in set(found))

    cluster.serve("kept", v1.uri, base="direct", **RUNTIME)
    cluster.serve("gone", v2.uri, base="direct", **RUNTIME)
    assert folders() == ["engine", "factors", "factors", "head", "head"]
    (host,) = cluster.hosts("direct", count=1)
    # The same kind of model, as a user's own export has it.
    (engine,) = shared_models(host, "engine")
    theirs = "triton-lora-engine-0123456789ab"
    for each in cluster.store.objects(f"direct/{engine}/"):
        data = cluster.store.read(each.key)
        if each.key.endswith("config.pbtxt"):
            data = data.replace(engine.encode(), theirs.encode()).rpartition(b"parameters")[0]
        cluster.store.write(each.key.replace(engine, theirs), data)
    with triton_at(host) as triton:
        triton.load_model(theirs)
    cluster.kubectl("delete", "lora/gone")
    eventually(lambda: folders() == ["engine", "engine", "factors", "head"])
    assert shared_models(host, "engine") == {engine, theirs}

    (data,) = (
        e.key for e in cluster.store.objects("direct/triton-lora-factors") if "data" in e.key
    )
    cluster.store.write(data, b"cut short")
    cluster.kubectl("delete", "pod", "--selector=app=direct")
    assert cluster.answers_as("kept", v1, cluster.hosts("direct", count=1))
    assert "StoreRepaired" in cluster.events("kept")


def manifests(cluster, *words):
    return subprocess.run(
        [sys.executable, "-m", "triton_lora", "manifests", *words],
        env=os.environ | cluster.state.environment(),
        capture_output=True,
        text=True,
    )


def assert_same(image, right, other):
    assert np.abs(image - right).max() < 1e-3 * np.abs(other - right).max()


@pytest.mark.release
def test_from_a_folder_to_images_that_stay_on_one_revision(cluster, tmp_path):
    toy_pipeline().save_pretrained(tmp_path / "toy")
    base, styles = cluster.upload(tmp_path / "toy", "toy"), tmp_path / "styles"
    own = write_style(tmp_path / "anime", 1, "unet", "text_encoder")
    write_style(tmp_path / "neon", 2, "unet", rank=2)
    styles.mkdir()
    shutil.copy(tmp_path / "anime" / STYLE_FILE, styles / "Anime_Style_v2.safetensors")
    (styles / "cut short.safetensors").write_bytes(b"\x80\0\0\0\0\0\0\0{")
    flags = ("--base-model=toy-unet", "--mode=Runtime", "--scale-per-request")
    printed = manifests(cluster, cluster.upload(styles, "My Styles"), *flags)
    assert printed.returncode == 1
    assert "cut short.safetensors is left out" in printed.stderr
    unet, text = yaml.safe_load_all(printed.stdout)

    def apply(adapter, **spec):
        cluster.kubectl.apply(adapter | {"spec": adapter["spec"] | spec})
        found = cluster.until(f"lora/{adapter['metadata']['name']}", has_settled)
        assert holds(found, "Ready"), message(found)
        return found

    cluster.kubectl.apply(
        cluster.base("toy-unet", source={"uri": f"{base}/unet"}),
        cluster.base("toy-text", source={"uri": f"{base}/text_encoder"}),
    )
    host, bare = cluster.hosts()[0], generate(toy_pipeline())
    apply(unet)
    # Without its text encoder's part, an image would only look right.
    with pytest.raises(Refusal, match="does not serve anime-style-v2-text"):
        use_triton(toy_pipeline(), f"{host}:8001", "anime-style-v2")
    apply(text)
    pipeline = use_triton(toy_pipeline(), f"{host}:8001", "anime-style-v2")
    for options in ({"cross_attention_kwargs": {"scale": 0.5}}, {}):
        assert_same(generate(pipeline, **options), first := generate(own, **options), bare)

    prompt = ("a cat", "cpu", 1, False)
    embeds = (each.encode_prompt(*prompt, lora_scale=0.3)[0].detach() for each in (pipeline, own))
    np.testing.assert_allclose(*embeds, atol=1e-4)
    # Offloading puts each module's forward back after an image, and this does the same.
    accelerate.hooks.add_hook_to_module(pipeline.unet, accelerate.hooks.ModelHook())
    accelerate.hooks.remove_hook_from_module(pipeline.unet)
    assert_same(generate(pipeline), first, bare)
    with pytest.raises(Refusal, match="each pipeline that shares it"):
        generate(type(own)(**pipeline.components, requires_safety_checker=False))
    with pytest.raises(Refusal, match="LoRAs of its own"):
        generate(
            use_triton(write_style(tmp_path / "x", 1, "unet"), f"{host}:8001", "anime-style-v2")
        )

    own.load_lora_weights(tmp_path / "neon", adapter_name="neon")
    own.set_adapters(["default", "neon"], [1, 0.5])
    stacked = generate(own)
    stack = [{"source": {"uri": cluster.upload(tmp_path / "neon", "neon")}, "scale": 0.5}]

    def image_across(update):
        pending = [update]

        def after_step(_, step, timestep, tensors):
            if step == 1 and pending:
                pending.pop()()
            return tensors

        return generate(pipeline, callback_on_step_end=after_step)

    assert_same(image_across(lambda: apply(unet, stack=stack)), first, stacked)
    assert_same(generate(pipeline), stacked, first)

    def revert_and_unload():
        apply(unet, rollout=NO_WINDOW)
        eventually(lambda: len(cluster.loaded(host, "anime-style-v2")) == 2)

    # Its revision has left, so it begins again.
    assert_same(image_across(revert_and_unload), first, stacked)


@pytest.mark.release
def test_a_placed_adapter_takes_a_canary_with_samples_and_is_aborted(cluster, tmp_path):
    v1, v2 = cluster.shared(), cluster.shared(1)
    analysis = {"duration": "2s", "minRequests": 20, "maxLatencyRatio": 1000}
    rollout = {"steps": [{"replicas": 1}, {"analysis": analysis}, {"pause": {}}]}
    spec = RUNTIME | {"replicas": 2, "rollout": rollout}
    sample = {
        "inputs": {n: e.tolist() for n, e in INPUTS.items()},
        "outputs": {"logits": v2.logits.tolist()},
    }
    (tmp_path / "samples.json").write_text(json.dumps(sample))
    samples = {"uri": cluster.upload(tmp_path, "canary-samples")}
    cluster.serve("canary", v1.uri, **spec)

    with cluster.traffic("canary", v1, v2) as traffic:
        cluster.kubectl.apply(cluster.adapter("canary", v2.uri, samples=samples, **spec))
        paused = cluster.until(
            "lora/canary", lambda e: reason(e) == "Paused" or holds(e, "Stalled")
        )
        assert reason(paused) == "Paused", message(paused)
        assert set(traffic.totals()) == {v1.name, v2.name}
        target = paused["status"]["target"]
        cluster.kubectl("annotate", "lora/canary", f"triton-lora.dev/abort={target}")
        assert traffic.await_only(v1.name)
    assert traffic.failures == []


@pytest.mark.release
def test_forty_adapters_share_one_export_and_one_engine_through_a_restart(cluster):
    versions = {f"style-{number}": cluster.train() for number in range(40)}
    # Settings of its own, so that no other test has made this export or this engine.
    cluster.kubectl.apply(
        cluster.base("forty", engine={"textPairs": False, "lora": {"maxRank": 8}})
    )
    before, hosts = len(cluster.jobs_created()), cluster.hosts()
    first, *_ = versions
    cluster.serve(first, versions[first].uri, base="forty", **RUNTIME)
    with cluster.traffic(first, versions[first], hosts=hosts[:1]) as traffic:
        cluster.kubectl.apply(
            *(cluster.adapter(name, e.uri, base="forty", **RUNTIME) for name, e in versions.items())
        )
        cluster.kubectl("wait", "lora", "--all", "--for=condition=Ready", "--timeout=500s")
        assert all(cluster.answers_as(name, version) for name, version in versions.items())
        jobs = cluster.jobs_created()[before:]
        (other,) = (pod for pod, host in cluster.ready_replicas().items() if host != hosts[0])
        cluster.kubectl("delete", "pod", other)
        cluster.kubectl("rollout", "status", "deployment/triton", "--timeout=240s")
        assert all(cluster.answers_as(name, version) for name, version in versions.items())

    assert traffic.failures == []
    steps = [re.search("inspect|base-export|base-build|lora-build|snapshot", e)[0] for e in jobs]
    counts = {each: steps.count(each) for each in steps if each != "snapshot"}
    assert counts == {"inspect": 40, "base-export": 1, "lora-build": 1, "base-build": 1}
    assert len(cluster.jobs_created()) == before + len(jobs)
    assert all(len(shared_models(each, "engine")) == 1 for each in cluster.hosts())
