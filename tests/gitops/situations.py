"""Objects whose status the operator's own decisions have written."""

from tests.decide.world import BROKEN, POOL, START, World, replica, stored_base
from triton_lora.api.base_model import BaseModelStatus
from triton_lora.api.conditions import Failure
from triton_lora.api.model import API_VERSION
from triton_lora.backends.registry import Defaults
from triton_lora.decide.base import decide_base
from triton_lora.decide.observation import BaseObservation, PoolView
from triton_lora.decide.pool import decide_pool

MANUAL = {"steps": [{"replicas": 1}, {"pause": {}}, {"pause": {}}]}


def stored(resource, resource_version="1"):
    """As the API server gives it."""
    found = resource.to_json() | {"apiVersion": API_VERSION, "kind": resource.kind}
    found["metadata"]["resourceVersion"] = resource_version
    if not found["metadata"].get("annotations"):
        found["metadata"].pop("annotations", None)
    return found


def first_rollout():
    world = World()
    world.apply("v1")
    return world


def refused():
    world = first_rollout()
    world.finish_jobs(failure=BROKEN)
    return world


def serving():
    world = World()
    world.serve("v1")
    return world


def inspecting_an_update():
    world = serving()
    world.apply("v2")
    return world


def loading_an_update():
    world = serving()
    world.build("v2")
    return world


def loading_a_canary():
    world = serving()
    world.build("v2", rollout=MANUAL)
    return world


def passing_fault():
    world = loading_an_update()
    world.fail_step(world.steps[0][1], "store")
    return world


def at_step(step):
    world = serving()
    world.apply("v2", rollout={"steps": [{"replicas": 1}, step]})
    world.work()
    return world


def paused():
    world = loading_a_canary()
    world.work()
    return world


def inconclusive():
    world = at_step({"analysis": {"duration": "10s"}})
    world.wait(60)
    return world


def failed_analysis():
    world = at_step({"analysis": {"duration": "10s"}})
    for pod, version in world.serving.items():
        world.call(pod, **{"failed" if version == "v2" else "succeeded": 500})
    world.wait(60)
    world.work()
    return world


def aborted():
    world = paused()
    world.command("abort")
    world.work()
    return world


def refused_update():
    world = inspecting_an_update()
    world.finish_jobs(failure=BROKEN)
    return world


def no_room():
    world = World()
    world.change("a", budget=1)
    world.apply("v1")
    world.work()
    return world


def draining():
    world = World()
    world.serve("v1", replicas=2)
    world.edit(replicas=1)
    return world


def suspended(world):
    world.edit(suspend=True)
    return world


def pool(*replicas, **problems):
    decision = decide_pool(PoolView(POOL, list(replicas), **problems), [], Defaults(), START)
    return POOL.replace(status=decision.status)


def misconfigured_pool():
    problem = Failure(reason="WrongControlMode", message="Triton takes no load.")
    return pool(replica("a", problem=problem))


def new_base(uri="hf://acme/bert", pool=POOL):
    base = stored_base()
    source = base.spec.source.replace(uri=uri)
    spec = base.spec.replace(source=source)
    base = base.replace(spec=spec, status=BaseModelStatus())
    decision = decide_base(BaseObservation(base, pool and PoolView(pool)), START)
    return base.replace(status=decision.status)
