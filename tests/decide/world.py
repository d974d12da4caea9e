"""A hand-driven world for the pure decisions: a test says what happens, and reads the decision."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.conditions import Failure
from triton_lora.api.pool import TritonPool
from triton_lora.api.recipe import Fit, Target
from triton_lora.api.rollout import Counters, Traffic
from triton_lora.backends.registry import Defaults, rules_of
from triton_lora.decide.actions import MakeUnready, Stage, Switch, Unload
from triton_lora.decide.adapter import decide_adapter
from triton_lora.decide.base import decide_base
from triton_lora.decide.build.builds import store_questions
from triton_lora.decide.observation import (
    ActionResult,
    AdapterObservation,
    BaseObservation,
    JobView,
    LoadedModels,
    PoolView,
    ReplicaView,
    Reservations,
    Stored,
)
from triton_lora.decide.revision.commands import apply_commands
from triton_lora.identity.jobs import JobResult
from triton_lora.identity.keys import artifact_key, export_key, short_fingerprint
from triton_lora.identity.manifests import EngineFacts
from triton_lora.identity.parts import is_packing, own_part

START = datetime(2026, 1, 1, tzinfo=UTC)
POOL = TritonPool.model_validate(
    {
        "metadata": {"name": "triton"},
        "spec": {
            "selector": {"matchLabels": {"app": "t"}},
            "store": {"uri": "s3://models/triton"},
            "allowedSources": [{"prefix": "hf://"}, {"prefix": "s3://"}],
        },
    }
)
ENGINE = EngineFacts(
    precision="fp16",
    tensor_parallelism=1,
    max_batch_size=1,
    max_input_length=4,
    max_sequence_length=5,
    end_ids=[1],
    kv_bytes_per_token=15,
)
"""With files of 100 bytes it counts as 200."""
BROKEN = Failure(reason="LoadFailed", message="It does not load.")


def replica(pod, **changes):
    ready = ReplicaView(pod, f"{pod}/0", f"{pod}:8001", Target(image="t:1"), True, admitted=True)
    return replace(ready, **{"container": {}} | changes)


def stored_base(**spec):
    spec = {"pool": "triton", "source": {"uri": "hf://acme/bert"}} | spec
    base = BaseModel.model_validate({"metadata": {"name": "bert"}, "spec": spec})
    return with_snapshot(base, POOL)


def with_snapshot(base, pool):
    (run,) = decide_base(BaseObservation(base, PoolView(pool)), START).jobs
    digest = "sha256:base" + base.spec.source.uri.removeprefix("hf://acme/bert")
    done = JobView(run.name, "", JobResult(digest=digest, resolved="hf://acme/bert@1"))
    decision = decide_base(BaseObservation(base, PoolView(pool), {run.name: done}), START)
    return base.model_copy(update={"status": decision.status})


class World:
    def __init__(self, name="support"):
        self.name = name
        self.others = Reservations()
        self.service_problem = None
        self.size = 100
        self.tensors = ("output logits FP32 [2]",)
        self.device_memory = None
        self.labels = None
        """Of what is built next, like `size`."""
        self.now = START
        self.base = stored_base()
        self.replicas = {pod: replica(pod) for pod in "ab"}
        self.loaded_models = {}
        self.store = {}
        self.jobs = {}
        self.results = []
        self.adapter = None
        self.decision = None
        self.pool = POOL
        self.wave = None
        self.store_problem = None
        self.fit = Fit(task="text-classification")
        """What an inspection finds."""
        self.digests = {}
        """What lies at an address, where that is not something of its own."""
        self.completed = {}
        """What a digest becomes, where today's rules read more files."""
        self.is_source_gone = False

    @property
    def status(self):
        return self.adapter.status

    @property
    def pool_view(self):
        return PoolView(self.pool, list(self.replicas.values()), self.store_problem)

    def edit_base(self, **spec):
        metadata = self.base.metadata
        metadata = metadata.model_copy(update={"generation": metadata.generation + 1})
        self.base = stored_base(**spec).model_copy(update={"metadata": metadata})
        return self.decide()

    def edit_pool(self, **spec):
        self.pool = TritonPool.model_validate(POOL.to_json() | {"spec": POOL.spec.to_json() | spec})
        return self.decide()

    @property
    def steps(self):
        return [(type(step).__name__, step.pod) for step in self.decision.actions]

    @property
    def wanted_jobs(self):
        return [run.request.step.name for run in self.decision.jobs]

    def apply(self, version, interval=None, **spec):
        source = {"uri": f"s3://adapters/{version}", "interval": interval}
        generation = self.adapter.metadata.generation + 1 if self.adapter else 1
        annotations = self.adapter.metadata.annotations if self.adapter else {}
        self.adapter = LoraAdapter.model_validate(
            {
                "metadata": {
                    "name": self.name,
                    "generation": generation,
                    "annotations": annotations,
                },
                "spec": {"baseModel": "bert", "source": source} | spec,
                "status": self.status.to_json() if self.adapter else {},
            }
        )
        return self.decide()

    def edit(self, **spec):
        found = self.adapter.to_json()
        found["metadata"]["generation"] += 1
        self.adapter = LoraAdapter.model_validate(found | {"spec": found["spec"] | spec})
        return self.decide()

    def command(self, name, value=None):
        """Returns why it was ignored, if it was."""
        found = self.adapter.to_json()
        value = self.status.target if value is None else value
        found["metadata"]["annotations"][f"triton-lora.dev/{name}"] = value
        self.adapter = LoraAdapter.model_validate(found)
        ignored = apply_commands(self.adapter).ignored
        self.decide()
        return ignored

    def call(self, pod, succeeded=0, failed=0, milliseconds=1):
        held = self.loaded_models[pod]
        micro = succeeded * milliseconds * 1000
        # As Triton's front counts them.
        more = Traffic(succeeded=succeeded, failed=2 * failed, microseconds=micro)
        alias, reached = held.counters.front.plus(more), held.counters.reached + succeeded + failed
        self.hold(pod, counters=Counters(front=alias, reached=reached), called_at=self.now)

    def restart_operator(self):
        for pod in self.loaded_models:
            self.hold(pod, verified=frozenset(), alias_state="unknown", switched_at=None)
        return self.decide()

    def forget(self, *fields):
        """Takes these out of the status at any depth, as a release without them stored it."""

        def without(value):
            if isinstance(value, dict):
                return {key: without(each) for key, each in value.items() if key not in fields}
            return [without(each) for each in value] if isinstance(value, list) else value

        status = without(self.status.to_json())
        self.adapter = LoraAdapter.model_validate(self.adapter.to_json() | {"status": status})

    def change(self, pod, **changes):
        self.replicas[pod] = replace(self.replicas[pod], **changes)

    @property
    def serving(self):
        """The version that answers on each pod."""
        known = filter(None, (self.status.candidate, *self.status.history))
        versions = {b.model: e.source.rpartition("/")[2] for e in known for b in e.builds}
        return {
            pod: versions.get(e.alias) for pod, e in sorted(self.loaded_models.items()) if e.alias
        }

    @property
    def routes(self):
        return [each.pod for each in self.decision.routes]

    def decide(self):
        """Passes, through stored JSON, until the status stands still."""
        for _ in range(10):
            before, pool = self.status.to_json(), self.pool_view
            uploads = {k: self.store.get(k) for k in store_questions(self.status, pool, Defaults())}
            loaded_models = {
                pod: replace(e, read_at=self.now) for pod, e in self.loaded_models.items()
            }
            seen = AdapterObservation(
                self.adapter, self.base, pool, loaded_models, self.jobs, uploads, self.results
            )
            self.decision = decide_adapter(
                replace(
                    seen,
                    base_names=["bert", "reranker"],
                    wave=self.wave,
                    others=self.others,
                    service_problem=self.service_problem,
                ),
                self.now,
            )
            self.results = []
            after = self.decision.status.to_json()
            self.adapter = LoraAdapter.model_validate(self.adapter.to_json() | {"status": after})
            if after == before:
                return self.decision.state
        raise AssertionError("the status never stands still")

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)
        return self.decide()

    def finish_jobs(self, failure=None, gave_up=False, only=None):
        for run in only or self.decision.jobs:
            step, result = run.request.step, JobResult(failure=failure)
            if failure:
                pass
            elif step.name == "inspect":
                uri = step.fetch.source.uri
                digest = step.pinned or self.digests.get(uri, uri)
                result = JobResult(digest=digest, resolved=uri, fit=self.fit)
                if digest in self.completed and (step.completion or not step.pinned):
                    is_asked = step.completion or digest in (step.rejected or ())
                    update = {"completed_from": digest if is_asked else None}
                    result = result.model_copy(update=update | {"digest": self.completed[digest]})
                if step.completion and self.is_source_gone:
                    result = JobResult(digest=digest, fit=self.fit, unconfirmed=True)
                stack = [e.pinned or e.fetch.source.uri for e in step.stack or ()]
                result = result.replace(stack=[self.digests.get(e, e) for e in stack] or None)
                if step.packs and export_key(recipe := step.recipe(result)) in self.store:
                    self.store[own_part(recipe, None).key] = Stored(
                        "upload", size=4, tensors=self.tensors
                    )
                if step.samples:
                    key = short_fingerprint(step.samples.source.uri)
                    samples = {"samples_digest": key, "samples_key": key}
                    result = result.model_copy(update=samples)
            elif step.name == "export":
                self.store[export_key(step.recipe)] = Stored("upload")
            else:
                built = Stored("upload", size=self.size, tensors=self.tensors, labels=self.labels)
                built = replace(built, device_memory=self.device_memory)
                if is_packing(step.recipe) and step.recipe.takes_factors:
                    built = replace(built, size=4)
                elif is_packing(step.recipe):
                    built = replace(built, size=1, task_id=len(self.store))
                elif rules_of(step.recipe.engine.backend).generates_text:
                    built = replace(built, llm=ENGINE)
                self.store[artifact_key(step.recipe, step.target)] = built
            self.jobs[run.name] = JobView(
                run.name, self.status.attempt, result, gave_up=gave_up, step=step.name
            )
        return self.decide()

    def hold(self, pod, **changes):
        self.loaded_models[pod] = replace(self.loaded_models.get(pod, LoadedModels()), **changes)

    def finish_steps(self, *pods):
        for step in self.decision.actions:
            if pods and step.pod not in pods:
                continue
            held = self.loaded_models.get(step.pod, LoadedModels())
            if isinstance(step, Stage):
                name = {step.model.name}
                self.hold(
                    step.pod,
                    loaded=held.loaded | name,
                    verified=held.verified | {(step.model.name, step.model.revision.id)},
                )
                if engine := step.model.build.engine:
                    self.change(step.pod, serves=self.replicas[step.pod].serves | {engine.model})
            elif isinstance(step, Switch):
                self.hold(
                    step.pod, alias=step.model.name, alias_state="settled", switched_at=self.now
                )
                self.hold(step.pod, counters=Counters(), alias_revision=step.model.revision.id)
                self._end(step)
            elif isinstance(step, Unload):
                name = {step.model}
                verified = frozenset(each for each in held.verified if each[0] != step.model)
                self.hold(step.pod, loaded=held.loaded - name, verified=verified)
            elif isinstance(step, MakeUnready):
                self.change(step.pod, admitted=False)
            else:
                self.hold(step.pod, alias=None)
        return self.decide()

    def fail_step(self, pod, blame):
        (step,) = [step for step in self.decision.actions if step.pod == pod]
        self._end(step, BROKEN, blame)
        return self.decide()

    def _end(self, step, *how):
        incarnation = self.replicas[step.pod].incarnation
        self.results.append(ActionResult(step, incarnation, *how))

    def build(self, version, **spec):
        self.apply(version, **spec)
        while self.decision.jobs:
            self.finish_jobs()

    def serve(self, version, **spec):
        self.apply(version, **spec)
        return self.finish()

    def work(self):
        """Until there is nothing to do but wait."""
        while self.decision.jobs:
            self.finish_jobs()
        while self.decision.actions:
            self.finish_steps()
        return self.decision.state

    def finish(self):
        assert self.work().kind == "ready"
        return self.loaded_models.get("a", LoadedModels()).alias
