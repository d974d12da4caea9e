"""The real client against the real sidecar, on real MinIO."""

import asyncio
import errno
import json
import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import aiohttp
import pytest
from botocore.client import BaseClient

from tests.sidecar.pod import MODEL, OTHER, TOKEN, UID, failure, held_downloads
from tests.sources.servers import closed_port
from triton_lora.errors import Outage, Refusal, StoreError, TritonLoraError
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.names import ROUTER, engine_model
from triton_lora.router.files import router_files
from triton_lora.sidecar import protocol
from triton_lora.sidecar.protocol import Gate
from triton_lora.sidecar.server import application
from triton_lora.store.s3 import Bucket

BARE = ModelFolder(config="bare")


def test_a_folder_is_pulled_once_and_then_left_alone_even_by_the_next_process(pod):
    files = {"model.onnx": b"graph", "deep/weights": os.urandom(2**20) * 65, "model.py": b""}
    folder, _ = pod.stored(files, config='name: "é"\n', texts={"route.json": "{}"})
    engine = engine_model("f" * 64)

    async def first(sidecar):
        assert await sidecar.repository() == str(pod.repository)
        await sidecar.pull(MODEL, folder)
        await sidecar.pull(ROUTER, BARE)
        await sidecar.pull(engine, BARE)

    call = BaseClient._make_api_call
    with patch.object(BaseClient, "_make_api_call", autospec=True, side_effect=call) as calls:
        pod.run(first)
    ranged = [each.args[2]["Key"] for each in calls.call_args_list if "Range" in each.args[2]]
    assert sum(key.endswith("deep/weights") for key in ranged) == 3, "parts of 32 MiB"
    for name, content in (files | {"route.json": b"{}", "__pycache__": b""}).items():
        assert (pod.repository / MODEL / "1" / name).read_bytes() == content
    assert (pod.repository / MODEL / "config.pbtxt").read_text() == folder.config
    code = {path.name: path.read_bytes() for path in (pod.repository / ROUTER / "1").iterdir()}
    assert code == router_files()
    assert list((pod.repository / engine / "1").iterdir()) == []

    before, whole = pod.stamps(MODEL), pod.files()
    (pod.repository / ".triton-lora/work/left-by-a-kill").write_bytes(b"half")
    with closed_port() as port:
        pod.run(lambda sidecar: sidecar.pull(MODEL, folder), endpoint=f"http://127.0.0.1:{port}")
    assert (pod.stamps(MODEL), pod.files()) == (before, whole)


@pytest.mark.parametrize(("local", "downloads"), [(b"abc", 0), (b"abd", 1)])
def test_a_file_that_another_model_has_is_copied_unless_it_was_damaged(pod, local, downloads):
    folder, _ = pod.stored({"base.data": b"abc"})

    async def story(sidecar):
        await sidecar.pull(MODEL, folder)
        (pod.repository / MODEL / "1/base.data").write_bytes(local)
        with patch.object(Bucket, "download", autospec=True, side_effect=Bucket.download) as calls:
            await sidecar.pull(OTHER, folder)
        assert calls.call_count == downloads

    pod.run(story)
    copy = pod.repository / OTHER / "1/base.data"
    assert (copy.read_bytes(), copy.stat().st_nlink) == (b"abc", 1)


def test_a_folder_that_has_lost_a_file_is_pulled_again(pod):
    folder, _ = pod.stored({"weights": b"abc"})

    async def story(sidecar):
        await sidecar.pull(MODEL, folder)
        (pod.repository / MODEL / "1/weights").write_bytes(b"a")
        await sidecar.pull(MODEL, folder)

    pod.run(story)
    assert (pod.repository / MODEL / "1/weights").read_bytes() == b"abc"


def test_requests_share_a_pull_that_outlives_its_caller_and_is_unseen_until_complete(pod):
    folder, _ = pod.stored({"weights": b"abc"})

    async def story(sidecar):
        await sidecar.pull(OTHER, BARE)
        (pod.repository / "someone-elses").mkdir()
        with held_downloads() as hold:
            callers = [asyncio.create_task(pod.client().pull(MODEL, folder)) for _ in range(3)]
            assert await asyncio.to_thread(hold.reached.wait, 60)
            for caller in callers:
                caller.cancel()
            await sidecar.keep_only([])
            assert sorted(os.listdir(pod.repository)) == [".triton-lora", "someone-elses"]
            hold.released.set()
            await sidecar.pull(MODEL, folder)
            assert hold.downloads == 1
        await sidecar.keep_only([MODEL])
        assert f"{MODEL}/1/weights" in pod.files()
        await sidecar.keep_only([OTHER])
        assert pod.files() == set()

    pod.run(story, patience=0.01)


def test_damage_in_the_store_is_refused_and_leaves_nothing(pod):
    def moved(name="weights", **update):
        return lambda files: {name: files["weights"].replace(**update)}

    async def story(sidecar):
        folders = []
        for content in (b"abd", b"a", b"abc" * 1000, None):
            folder, files = pod.stored({"weights": b"abc", "fine": b"x"})
            key = pod.store.prefix + files["weights"].key
            pod.store.bucket.write(key, content) if content else pod.store.bucket.delete(key)
            folders.append(folder)
        pod.store.bucket.write(f"{pod.store.prefix}neighbour/secret", b"abc")
        for edit in (
            moved("../config.pbtxt"),
            moved(str(pod.folder / "outside")),
            moved(key="neighbour/secret"),
            moved(key=".triton-lora/../neighbour/secret"),
        ):
            folders.append(pod.stored({"weights": b"abc"}, edit)[0])
        for folder in folders:
            error = await failure(sidecar.pull(MODEL, folder))
            assert (type(error), error.reason) == (Refusal, "StoreCorrupt")
            assert "pod triton-0" in error.message
            assert "retry" in error.message
            assert pod.files() == set()

    pod.run(story)
    assert not (pod.folder / "outside").exists()


def test_only_our_names_and_the_stores_own_artifacts_are_taken(pod):
    folder, _ = pod.stored({"weights": b"abc"})

    def changed(**update):
        return folder.replace(**update)

    async def story(sidecar):
        for model, asked, reason in (
            ("support", folder, "OrderInvalid"),
            (f"../{MODEL}", folder, "OrderInvalid"),
            (f"{MODEL}\n", folder, "OrderInvalid"),
            (".triton-lora", folder, "OrderInvalid"),
            (ROUTER, folder, "OrderInvalid"),
            (MODEL, changed(upload=None), "OrderInvalid"),
            (MODEL, changed(artifact=f"../bases/{folder.artifact}"), "OrderInvalid"),
            (MODEL, changed(texts={"model.py": "code"}), "OrderInvalid"),
            (MODEL, changed(config="x" * 2**20), "OrderInvalid"),
            (MODEL, changed(format=99), "SidecarTooOld"),
            (MODEL, changed(upload="another"), "ArtifactMissing"),
            (MODEL, changed(artifact="0" * 64), "ArtifactMissing"),
        ):
            error = await failure(sidecar.pull(model, asked))
            assert error.reason == reason, (model, error)
            assert isinstance(error, Outage if reason == "ArtifactMissing" else Refusal)
        error = await failure(pod.client(store="s3://models/elsewhere").pull(MODEL, folder))
        assert error.reason == "SidecarMisconfigured"
        assert pod.files() == set()
        await pod.client(store=f"{pod.settings.store}/").pull(MODEL, folder)

    pod.run(story)


def test_a_pull_that_does_not_fit_waits_for_a_retirement(pod, monkeypatch):
    folder, _ = pod.stored({"weights": bytes(600)})
    huge, _ = pod.stored({"w": b"a"}, lambda e: {"w": e["w"].replace(size=2**60)})

    async def within_the_limit(sidecar):
        with held_downloads() as hold:
            first = asyncio.create_task(sidecar.pull(MODEL, folder))
            assert await asyncio.to_thread(hold.reached.wait, 60)
            assert (await failure(sidecar.pull(OTHER, folder))).reason == "RepositoryFull"
        await first
        error = await failure(sidecar.pull(OTHER, folder))
        assert (type(error), error.reason) == (Outage, "RepositoryFull")
        assert "takes 601 bytes, and 379 are left" in error.message
        await sidecar.keep_only([])
        await sidecar.pull(OTHER, folder)
        await sidecar.keep_only([])

    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def within_the_disk(sidecar):
        assert (await failure(sidecar.pull(MODEL, huge))).reason == "RepositoryFull"
        monkeypatch.setattr(Path, "write_bytes", no_space)
        assert (await failure(sidecar.pull(MODEL, folder))).reason == "RepositoryFull"
        assert pod.files() == set()

    pod.run(within_the_limit, size_limit=1000)
    pod.run(within_the_disk)


def test_trouble_with_the_store_is_told_from_trouble_with_the_sidecar(pod):
    folder, _ = pod.stored({"weights": b"abc"})
    key = pod.folder / "AWS_SECRET_ACCESS_KEY"
    right = key.read_text()

    async def rotated(sidecar):
        for wrong in ("revoked-key", ""):
            key.write_text(wrong)
            error = await failure(sidecar.pull(MODEL, folder))
            assert isinstance(error, StoreError)
            assert "revoked-key" not in error.message
        key.write_text(f"\ufeff{right}\r\n")
        await sidecar.pull(MODEL, folder)

    async def store_is_down(sidecar):
        assert isinstance(await failure(sidecar.pull(OTHER, folder)), StoreError)

    pod.run(rotated)
    with closed_port() as port:
        pod.run(store_is_down, endpoint=f"http://127.0.0.1:{port}")
        for wrong in (port, int(pod.settings.endpoint.rpartition(":")[2])):
            pod.port = wrong
            error = asyncio.run(failure(pod.client().pull(MODEL, folder)))
            assert (type(error), error.reason) == (Outage, "SidecarUnreachable")


def test_only_what_the_operator_signed_for_this_pod_is_taken_and_only_once(pod):
    body = json.dumps({"models": [MODEL]}).encode()

    async def story(sidecar):
        await sidecar.pull(MODEL, BARE)
        for stranger in (pod.client(tokens=(b"x" * 32,)), pod.client(uid="another-pod")):
            assert (await failure(stranger.keep_only([]))).reason == "SidecarRejected"
        async with aiohttp.ClientSession(f"http://127.0.0.1:{pod.port}") as session:

            async def status(path, data, headers):
                async with session.post(path, data=data, headers=headers) as answer:
                    return answer.status

            assert (await session.get(protocol.HEALTH)).status == 200
            challenge = (await (await session.get(protocol.CHALLENGE)).json())["challenge"]
            signature = protocol.signature(TOKEN, UID, challenge, protocol.KEEP, body)
            signed = {protocol.CHALLENGE_HEADER: challenge, protocol.SIGNATURE_HEADER: signature}
            for path in (protocol.DESCRIBE, protocol.PULL, protocol.KEEP):
                assert await status(path, body, {}) == 401
            assert await status(protocol.KEEP, b'{"models": []}', signed) == 401
            assert await status(protocol.DESCRIBE, body, signed) == 401
            assert await status(protocol.KEEP, body, dict.fromkeys(signed, "é")) == 401
            assert await status(protocol.KEEP, bytes(2**20 + 1), signed) == 413
            assert await status(protocol.KEEP, body, signed) == 200
            assert await status(protocol.KEEP, body, signed) == 401
        assert (pod.repository / MODEL).exists()

    pod.run(story)


def test_a_challenge_expires_and_dies_with_its_process():
    now = [1000.0]
    gate, restarted = (Gate(UID, lambda: TOKEN, lambda: now[0]) for _ in range(2))

    def signed(challenge):
        return challenge, protocol.signature(TOKEN, UID, challenge, "/", b""), "/", b""

    used, unused = signed(gate.challenge()), signed(gate.challenge())
    assert not restarted.admits(*used)
    assert gate.admits(*used)
    now[0] += 61
    assert gate.admits(*signed(gate.challenge()))
    assert not gate.admits(*used)
    assert not gate.admits(*unused)


def test_the_token_can_be_rotated_on_either_side_first(pod):
    new, cues = b"n" * 32, []

    async def story(_):
        await pod.client(tokens=(new, TOKEN)).keep_only([])
        pod.settings.token_file.write_bytes(b"\xef\xbb\xbf" + new + b"\r\n")
        await pod.client(tokens=(new,)).keep_only([])
        await failure(pod.client(on_rejected=lambda: cues.append("read it again")).keep_only([]))
        pod.settings.token_file.write_bytes(b"")
        assert (await failure(pod.client(tokens=(b"",)).keep_only([]))).reason == (
            "CredentialsMissing"
        )

    pod.run(story)
    assert cues == ["read it again"]


def test_a_mistake_in_the_arguments_stops_the_start(pod, monkeypatch):
    monkeypatch.delenv("TRITON_LORA_SIDECAR_TOKEN", raising=False)
    for change, hint in (
        ({"token_file": None}, "TRITON_LORA_SIDECAR_TOKEN"),
        ({"store": "s3://http://minio:9000/models"}, "--store"),
        ({"endpoint": "minio:9000"}, "--endpoint"),
        ({"store_keys": pod.folder / "nowhere"}, "AWS_ACCESS_KEY_ID"),
        ({"repository": pod.settings.token_file}, "writable volume"),
    ):
        with pytest.raises(TritonLoraError, match=hint):
            application(replace(pod.settings, **change))
    monkeypatch.setenv("TRITON_LORA_SIDECAR_TOKEN", TOKEN.decode())
    pod.run(lambda sidecar: sidecar.keep_only([]), token_file=None)
