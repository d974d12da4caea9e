"""Real faults under traffic. `Arena.under_traffic` checks that each heals, and harms no other."""

import json
from contextlib import suppress

import psutil
import pytest

from tests.chaos.arena import BYSTANDER, POOL, SUBJECT, has_sent, nth
from tests.e2e.cluster import eventually, reason, triton_at
from triton_lora.identity.names import READINESS_MODEL
from triton_lora.sandbox.session import holds

pytestmark = pytest.mark.slow

JOB_OUTPUTS = ("adapters", "artifacts")


def writing(folder):
    return lambda request: request.method == "PUT" and folder in request.path


def both_adapters_on(pod):
    return {(SUBJECT, pod), (BYSTANDER, pod)}


def model_of(adapter):
    return adapter["status"]["history"][0]["builds"][0]["model"]


def test_the_operator_is_killed_at_a_random_point_of_each_step(arena, chance):
    cluster, pods = arena.cluster, sorted(arena.hosts)

    def loading(request):
        return request.from_triton and f"{SUBJECT}--" in request.path

    # Each step sends at least this many requests.
    points = [
        nth(chance.randint(1, 3), writing(f"/.triton-lora/{chance.choice(JOB_OUTPUTS)}/")),
        nth(chance.randint(1, 4), writing(f"/{SUBJECT}--")),
        nth(chance.randint(1, 80), loading),
        nth(chance.randint(1, 15), arena.switching_to(chance.choice(pods))),
    ]
    jobs = len(cluster.jobs_created())
    with (
        arena.under_traffic(),
        arena.relay.holding(lambda request: sum(point(request) for point in points)) as hold,
    ):
        logs = {pod: len(arena.triton_log(pod)) for pod in pods}
        arena.update()
        for _ in points:
            request, operator = hold.next(), arena.operator()
            is_its_own = has_sent(operator, request)
            leads = cluster.operator_log().count("Leading as")
            assert not holds(arena.adapter(), "Ready")
            operator.kill()
            # What the dead operator had begun may go on under its successor.
            if chance.random() < 0.5:
                eventually(lambda n=leads: cluster.operator_log().count("Leading as") > n)
            request.drop() if is_its_own else request.release()
        model = model_of(arena.await_ready())

    assert len(cluster.jobs_created()) == jobs + 2
    for pod, start in logs.items():
        log = arena.triton_log(pod)[start:]
        assert log.count(f'"loading: {model}') == 1
        assert f'"loading: {BYSTANDER}--' not in log


@pytest.mark.release
def test_triton_is_killed_during_a_load_that_has_held_up_no_other_adapter(arena, seed):
    with arena.under_traffic() as excused:
        with arena.relay.holding(arena.downloading()) as hold:
            arena.update()
            victim = arena.sender_of(hold.next())
            arena.update(BYSTANDER)
            arena.await_ready(BYSTANDER)

            model = hold.caught[0].path.split("/")[3]
            assert f"successfully loaded '{model}'" not in arena.triton_log(victim)
            assert reason(arena.adapter()) == "Verifying"
            excused |= both_adapters_on(victim)
            arena.triton(victim).kill()
        await_reload(arena, victim)


def test_triton_is_killed_during_a_switch(arena, chance):
    victim = chance.choice(sorted(arena.hosts))
    old = model_of(arena.adapter())
    with arena.under_traffic() as excused:
        with arena.relay.holding(nth(chance.randint(1, 15), arena.switching_to(victim))) as hold:
            arena.update()
            hold.next()
            assert arena.cluster.alias_target(arena.hosts[victim], SUBJECT) == old
            assert reason(arena.adapter()) == "Switching"
            excused |= both_adapters_on(victim)
            arena.triton(victim).kill()
        await_reload(arena, victim)


def await_reload(arena, pod):
    """It has both adapters from the moment that its readiness probe would pass."""

    def has_readiness_model():
        with triton_at(arena.hosts[pod]) as triton, suppress(Exception):
            return triton.is_model_ready(READINESS_MODEL, client_timeout=5)

    eventually(has_readiness_model, longest_pause=0.05)
    for name in (SUBJECT, BYSTANDER):
        assert arena.cluster.answers(name, hosts=[arena.hosts[pod]])


@pytest.mark.release
def test_a_job_is_killed_during_its_upload(arena, chance):
    cluster, last = arena.cluster, chance.choice(["/probes.safetensors", "/manifest.json"])

    def uploading(request):
        return writing("/.triton-lora/artifacts/")(request) and request.path.endswith(last)

    with arena.under_traffic():
        with arena.relay.holding(nth(1, uploading)) as hold:
            arena.update()
            request, job = hold.next(), cluster.process_of(cluster.next_pod("build"))
            assert has_sent(job, request)
            job.kill()
            request.drop()
            folder = "/".join(request.path.split("/")[2:6]) + "/"
            (cut_off,) = {each.key.split("/")[4] for each in cluster.store.objects(folder)}
            assert cluster.store.read(f"{folder}manifest.json") is None
        (build,) = arena.await_ready()["status"]["history"][0]["builds"]
    assert build["upload"] != cut_off
    assert json.loads(cluster.store.read(f"{folder}manifest.json"))["upload"] == build["upload"]


def test_the_store_stops_during_a_load(arena, seed):
    cluster, version = arena.cluster, arena.cluster.train()
    with arena.under_traffic(), arena.relay.holding(nth(1, arena.downloading())) as hold:
        arena.update()
        request = hold.next()
        with cluster.store_down():
            request.drop()
            # This pool is at rest, and finds it out by itself.
            cluster.until("tritonpool/triton", lambda pool: reason(pool) == "StoreUnreachable")
            arena.update(BYSTANDER, version)
            for name in (BYSTANDER, SUBJECT):
                waiting = cluster.until(f"lora/{name}", has_met_the_outage)
                assert holds(waiting, "Reconciling")
                assert holds(waiting, "Available")


def has_met_the_outage(adapter):
    """A Job that starts before its pool has noticed finds its source on the same server down."""
    return reason(adapter) in ("StoreUnreachable", "SourceUnreachable") or holds(adapter, "Stalled")


@pytest.mark.release
def test_the_store_is_slow(arena, chance, seed):
    longest, delayed = (0.04, 0.3)[seed % 2], []

    def delay(request):
        delayed.append(request)
        return chance.uniform(0, longest)

    with arena.under_traffic(), arena.relay.delaying(delay):
        arena.update()
        assert not arena.await_ready()["status"].get("faults")
    assert {each.from_triton for each in delayed} == {True, False}


@pytest.mark.release
def test_the_api_server_restarts_during_a_load(arena, seed):
    cluster, outlasts_the_lease = arena.cluster, seed % 2
    before = arena.wanted[SUBJECT]
    with arena.under_traffic():
        with arena.relay.holding(nth(1, arena.downloading())) as hold:
            arena.update()
            hold.next()
            server, operator = arena.api_server(), arena.operator()
            server.kill()
            eventually(lambda: not server.is_running(), longest_pause=0.05)
        if outlasts_the_lease:
            successor = arena.api_server()
            successor.suspend()
            try:
                eventually(lambda: not operator.is_running())
            finally:
                successor.resume()
        eventually(cluster.api_server_is_ready)
        arena.await_ready()
        # Only a watch that has come back tells of this.
        arena.update(version=before)


@pytest.mark.parametrize("place", ["artifact", "model's folder"])
@pytest.mark.release
def test_a_stored_file_is_corrupted(arena, chance, seed, place):
    cluster = arena.cluster
    # The operator is about to copy the artifact, or has copied it and not yet asked for the load.
    record = "copies" if place == "artifact" else "models"
    builds = cluster.builds_started()
    with arena.under_traffic():
        with arena.relay.holding(nth(1, writing(f"/.triton-lora/{record}/{SUBJECT}--"))) as hold:
            arena.update()
            model = hold.next().path.rpartition("/")[2].removesuffix(".json")
            _, artifact = cluster.artifact_of(arena.adapter(), POOL)
            # The base's own bytes lie in the export, which takes long to make again.
            home = ("/artifacts/", "/exports/")[seed % 2]
            name = chance.choice([n for n, e in artifact["files"].items() if home in e["key"]])
            key = artifact["files"][name]["key"] if place == "artifact" else f"{model}/1/{name}"
            size = artifact["files"][name]["size"]
            damaged = chance.choice([chance.randbytes(size), bytes(size), b"cut off"])
            cluster.store.write(f"{POOL}/{key}", damaged)
        healed = arena.await_ready()
    assert "StoreRepaired" in cluster.events(SUBJECT)
    is_rebuilt = model_of(healed) != model
    assert is_rebuilt == (place == "artifact")
    assert cluster.builds_started() == builds + 1 + is_rebuilt


def test_models_are_unloaded_behind_the_operators_back(arena, chance):
    cluster, pod = arena.cluster, chance.choice(sorted(arena.hosts))
    models = [model_of(arena.adapter()), SUBJECT, READINESS_MODEL]
    with arena.under_traffic() as excused, triton_at(arena.hosts[pod]) as triton:
        excused.add((SUBJECT, pod))
        for model in chance.sample(models, len(models)):
            loads = arena.triton_log(pod).count(loaded := f"successfully loaded '{model}'")
            triton.unload_model(model)
            eventually(lambda n=loads, line=loaded: arena.triton_log(pod).count(line) > n)
            eventually(lambda: arena.answers_rightly(SUBJECT))
            arena.await_ready()
        assert cluster.alias_target(arena.hosts[pod], SUBJECT) == models[0]


@pytest.mark.release
def test_a_replica_freezes_during_a_load_and_holds_up_no_other(arena, seed):
    cluster = arena.cluster
    with arena.under_traffic() as excused, arena.relay.holding(nth(1, arena.downloading())) as hold:
        arena.update()
        request = hold.next()
        sick = arena.sender_of(request)
        excused |= both_adapters_on(sick)
        with cluster.frozen(cluster.kubectl.get(f"pod/{sick}")):
            request.release()
            arena.update(BYSTANDER)
            for name in (SUBJECT, BYSTANDER):
                eventually(lambda name=name: arena.answers_rightly(name, arena.other(sick)))
            assert arena.triton(sick).status() == psutil.STATUS_STOPPED
            assert arena.adapter()["status"]["pods"] != "2/2"
