"""Several adapters on one pool, with their steps ending in any order."""

import random
from dataclasses import replace
from datetime import timedelta

import pytest

from tests.decide.world import World, replica
from triton_lora.controller.pools.reservations import PoolReservations
from triton_lora.decide.actions import Stage
from triton_lora.decide.observation import LoadedModels
from triton_lora.decide.pool import holds_back

ROLLOUTS = [{}, {"steps": [{"replicas": 1}, {"pause": {"duration": "20s"}}]}]


class Fleet:
    """Each revision takes 150 bytes."""

    def __init__(self, chance):
        self.chance = chance
        self.budget = chance.choice([450, 500, 600, 900])
        self.replicas = {pod: replica(pod, budget=self.budget, node=pod) for pod in "abc"}
        self.reservations = PoolReservations(lambda name: None)
        self.worlds = [World(name) for name in "xyz"]
        for world in self.worlds:
            world.replicas = self.replicas
            self.act(world, lambda w=world: w.apply("v0", replicas=chance.choice([None, 2, 3])))

    def act(self, world, action):
        world.others = self.reservations.others(world.name)
        action()
        # As in the operator, a step starts with its decision, and takes memory from then on.
        for step in world.decision.actions:
            if isinstance(step, Stage):
                held = world.loaded_models.get(step.pod, LoadedModels())
                world.hold(step.pod, loaded=held.loaded | {step.model.name})
        self.reservations.record(world.name, world.decision.reservations)
        for pod in self.replicas:
            loaded = sum(
                len(w.loaded_models[pod].loaded) for w in self.worlds if pod in w.loaded_models
            )
            assert loaded * 150 <= self.budget

    def tick(self):
        for each in self.worlds:
            each.now += timedelta(seconds=2)
        self.admit_pods()
        world = self.chance.choice(self.worlds)
        self.act(world, world.decide)
        if world.decision.jobs:
            self.act(world, world.finish_jobs)
        self.act(world, lambda: world.finish_steps(*self.chance.sample("abc", 2)))
        if world.status.current:
            assert world.routes
            ready = [pod for pod, each in self.replicas.items() if each.pod_ready]
            called = world.routes if world.adapter.spec.replicas else ready
            assert called
            assert all(world.loaded_models[pod].alias for pod in called)

    def admit_pods(self):
        pool = self.worlds[0].pool_view
        for pod, view in self.replicas.items():
            serves = frozenset(w.name for w in self.worlds if pod in w.serving)
            held = any(holds_back(w.adapter, view, pool) for w in self.worlds)
            self.replicas[pod] = replace(
                view, serves=serves, pod_ready=view.admitted, admitted=view.admitted or not held
            )

    def change(self, version):
        world, chance = self.chance.choice(self.worlds), self.chance
        replicas = world.adapter.spec.replicas and chance.choice([2, 3])
        change = chance.choice(
            [
                lambda: world.apply(version, replicas=replicas, rollout=chance.choice(ROLLOUTS)),
                lambda: world.apply("v0", replicas=replicas),
                lambda: world.edit(replicas=replicas),
                lambda: world.command("abort", f"{world.status.target}/{version}"),
            ]
        )
        self.act(world, change)

    def converge(self):
        for _ in range(1000):
            self.tick()
            if all(world.decision.state.kind == "ready" for world in self.worlds):
                return
        raise AssertionError([world.decision.state for world in self.worlds])


@pytest.mark.parametrize("seed", range(5))
def test_the_budget_holds_requests_find_a_model_and_every_rollout_ends(seed):
    fleet = Fleet(random.Random(seed))
    fleet.converge()
    for number in range(1, 12):
        fleet.change(f"v{number}")
        for _ in range(fleet.chance.randrange(20)):
            fleet.tick()
        if number % 4 == 0:
            fleet.reservations.restore(world.adapter for world in fleet.worlds)
    for world in fleet.worlds:
        fleet.act(world, lambda w=world: w.apply("last", replicas=w.adapter.spec.replicas))
    fleet.converge()
    assert {version for w in fleet.worlds for version in w.serving.values()} == {"last"}
