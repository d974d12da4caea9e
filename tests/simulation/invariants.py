"""Checks what must hold at every moment, by what Triton would answer a client."""

from collections import defaultdict
from typing import NamedTuple

from tests.simulation.stand_ins.api_server import name_of
from tests.simulation.stand_ins.backends import REQUEST
from tests.simulation.stand_ins.builder import source_of
from tests.simulation.stand_ins.clock import seconds
from tests.simulation.stand_ins.store import PREFIX
from tests.simulation.stand_ins.triton import Refused
from triton_lora.api.commands import annotation_of
from triton_lora.identity.names import ENGINE_PREFIX, READINESS_MODEL, adapter_of

# What happens behind the operator's back must show in status within this time.
_NOTICE_SECONDS = 10
# After an outage, a reconcile that kept failing may first wait this long.
_BACKOFF_SECONDS = 30
# Requests under way, and kube-proxy's lag.
_TAIL_SECONDS = 2


class Violation(AssertionError):
    def __init__(self, kind, message):
        super().__init__(f"{kind}: {message}")
        self.kind = kind


class AliasState(NamedTuple):
    target: str
    answer: int | None


class Invariants:
    def __init__(self, world):
        self.aliases = defaultdict(dict)
        """By pod and adapter."""
        self.is_meddling = False
        """The change under way is an injected fault, and not the operator's."""
        self._world = world
        self._excused = {}
        self._routed_at, self._pointed_at, self._needed_since = {}, {}, {}
        self._held = defaultdict(set)
        self._aborted, self._models = {}, set()
        """By adapter, the source that was aborted and the models that there were by then."""
        self._barred = {}
        """Since when each model is aborted, undone or deleted."""
        world.api.listeners.append(self._written)
        world.bucket.on_loss = self._object_lost

    def excuse(self, subject):
        """Status may be wrong for a while about this pod, or about the `base`."""
        self._excused[subject] = max(self._excused.get(subject, 0), seconds() + _NOTICE_SECONDS)

    def tick(self):
        world = self._world
        if not world.operator.alive or world.network.calm_at > seconds():
            later = seconds() + _NOTICE_SECONDS + _BACKOFF_SECONDS
            self._excused = dict.fromkeys(self._excused, later)
        self._excused = {each: end for each, end in self._excused.items() if end > seconds()}
        for adapter in world.api.list("loraadapters"):
            self._check_ready(adapter)
            for pod in self.called(adapter) if _has_served(adapter) else ():
                self._routed_at[pod.name, adapter["metadata"]["uid"]] = seconds()

    def called(self, adapter):
        """The pods that get its requests: by its own Service, or by the pool's."""
        found = self._world.api.get("endpointslices", f"lora-{name_of(adapter)}") or {}
        endpoints = found.get("endpoints") or ()
        routed = {each["targetRef"]["name"] for each in endpoints if each["conditions"]["ready"]}
        return [
            pod
            for pod in self._world.pods
            if not pod.is_terminating
            and (pod.name in routed or (pod.is_ready and _is_everywhere(adapter)))
        ]

    def answer(self, pod, name):
        return self.aliases[pod.name].get(name, AliasState("", None)).answer

    def replica_changed(self, pod):
        models = pod.triton.models if pod.triton else {}
        before, held = self.aliases[pod.name], self._held[pod.name]
        self.aliases[pod.name] = aliases = {
            name: AliasState(models[name].target, _ask(pod.triton, name))
            for name in self._world.names
            if name in models
        }
        self._held[pod.name] = set(models)
        if self.is_meddling or not pod.triton:
            return
        for name, alias in aliases.items():
            if alias != before.get(name):
                self._check_verified(pod, alias, models[alias.target])
                self._check_not_aborted(pod, name, alias)
            if name not in before and READINESS_MODEL not in models:
                self._check_filled_rightly(pod, name, alias)
        for name, alias in before.items():
            self._pointed_at[pod.name, alias.target] = seconds()
            if alias.answer and not self.answer(pod, name):
                self._check_unused(pod, name)
        for model in held - models.keys():
            left = self._pointed_at.get((pod.name, model), -_TAIL_SECONDS)
            if seconds() - left < _TAIL_SECONDS and adapter_of(model) in aliases:
                self._fail("in use", f"{model} left {pod.name} with requests under way")
        if READINESS_MODEL in models.keys() - held:
            self._check_loaded_before_ready(pod)
        self._check_memory(pod, models)

    def _check_verified(self, pod, alias, model):
        if model.config.name not in model.callers:
            self._fail("unverified", f"{pod.name} switched to {alias.target} without a probe")
        if alias.answer is not None and alias.answer < 0:
            self._fail("unverified", f"{pod.name} switched to {alias.target}, which is wrong")

    def _check_not_aborted(self, pod, name, alias):
        """A switch that was under way may still land, but no later model of those files may."""
        source, known = self._aborted.get(name, (None, ()))
        if alias.answer and alias.target not in known and source_of(alias.answer) == source:
            self._fail("stopped", f"{pod.name} switched to {alias.target}, of an aborted source")

    def _check_filled_rightly(self, pod, name, alias):
        if self._barred.get(alias.target, seconds()) < pod.started_at:
            self._fail("stopped", f"{pod.name} has brought {alias.target} back")
        adapter = self._world.api.get("loraadapters", name) or {}
        status = adapter.get("status", {})
        progress, drained = status.get("progress", {}), status.get("drains", ())
        is_held = progress.get("passed", 0) < len(progress.get("steps", ()))
        if is_held and _is_everywhere(adapter) and pod.name not in (e["pod"] for e in drained):
            canary = stored_names([status["candidate"]]) - stored_names(status["history"][:1])
            if alias.target in canary:
                self._fail("widened", f"{pod.name} has filled with the canary {alias.target}")

    def _note_barred(self, event, adapter):
        status = adapter.get("status", {})
        history, candidate = status.get("history", []), status.get("candidate")
        revisions = [*history, *filter(None, [candidate])]
        wanted = [*history[:1], *([candidate] if candidate and "failure" not in status else [])]
        allowed = set() if event == "DELETED" else stored_names(wanted)
        for model in stored_names(revisions) - allowed:
            self._barred.setdefault(model, seconds())
        for model in allowed:
            self._barred.pop(model, None)

    def _note_abort(self, adapter):
        name, status = name_of(adapter), adapter.get("status", {})
        history, candidate = status.get("history", []), status.get("candidate")
        self._models |= stored_names([*history, *filter(None, [candidate])])
        uri = adapter["spec"]["source"]["uri"]
        source = uri.rpartition("/")[2]
        retry = adapter["metadata"].get("annotations", {}).get(annotation_of("retry"))
        is_retried = retry != status.get("acknowledged", {}).get("retry")
        is_moot = "deletionTimestamp" in adapter["metadata"] or not history
        if is_retried or is_moot or self._aborted.get(name, [source])[0] != source:
            self._aborted.pop(name, None)
        elif status.get("failure", {}).get("reason") == "Aborted" and (
            history[0]["source"] != uri == (candidate or {}).get("source")
        ):
            self._aborted.setdefault(name, (source, set(self._models)))

    def _check_unused(self, pod, name):
        adapter = self._world.api.get("loraadapters", name)
        if adapter and _has_served(adapter):
            last = self._routed_at.get((pod.name, adapter["metadata"]["uid"]), -_TAIL_SECONDS)
            if pod in self.called(adapter) or seconds() - last < _TAIL_SECONDS:
                self._fail("in use", f"{pod.name} stopped answering to {name} under traffic")

    def _check_loaded_before_ready(self, pod):
        for adapter in self._world.api.list("loraadapters"):
            name, since = name_of(adapter), self._needed_since.get(adapter["metadata"]["uid"])
            is_old = since is not None and seconds() - since > _NOTICE_SECONDS
            elsewhere = any(self.answer(each, name) for each in self.called(adapter))
            if is_old and elsewhere and not self.answer(pod, name):
                self._fail("lie", f"{pod.name} has the readiness model without {name}")

    def _check_memory(self, pod, models):
        is_llm, room = self._world.base.is_llm, self._world.room
        big = [e for e in models if (e.startswith(ENGINE_PREFIX) if is_llm else adapter_of(e) != e)]
        if room and len(big) > room:
            self._fail("overbooked", f"{pod.name} has room for {room}, and holds {big}")

    def _written(self, event, plural, adapter):
        if plural != "loraadapters":
            return
        self._note_abort(adapter)
        self._note_barred(event, adapter)
        uid = adapter["metadata"]["uid"]
        if _has_served(adapter) and _is_everywhere(adapter):
            self._needed_since.setdefault(uid, seconds())
        else:
            self._needed_since.pop(uid, None)
        self._check_ready(adapter)

    def _check_ready(self, adapter):
        if not is_ready(adapter):
            return
        world, name, pods = self._world, name_of(adapter), self.called(adapter)
        desired = world.desired[name]
        right = desired.answer(world.base)
        if not self._excused and len(pods) < (desired.replicas or 1):
            self._fail("lie", f"{name} is Ready on {len(pods)} pods")
        for pod in pods if "base" not in self._excused else ():
            answer = self.answer(pod, name)
            if pod.name not in self._excused and (answer != right or not desired.is_valid):
                self._fail("lie", f"{name} is Ready, but {pod.name} gives {answer}, not {right}")
        if not self._excused:
            world.has_served(name)

    def _object_lost(self, key):
        """A record may be hidden for a moment while the collector looks again. A file may not."""
        world, key = self._world, key.removeprefix(PREFIX)
        if key.endswith("/manifest.json"):
            return
        model = key.partition("/")[0]
        for pod in world.pods:
            if pod.triton and model in pod.triton.models:
                self._fail("in use", f"{key} is lost while {pod.name} has it loaded")
        for manifest, data in world.bucket.data.items():
            if manifest.endswith("/manifest.json") and key.encode() in data:
                self._fail("in use", f"{key} is lost while {manifest} names it")
        for adapter in world.api.list("loraadapters"):
            if stored_names(adapter.get("status", {}).get("history", ())) & set(key.split("/")):
                self._fail("in use", f"{key} is lost while {name_of(adapter)} can go back to it")

    def _fail(self, kind, message):
        self._world.fail(Violation(kind, message))


def is_ready(adapter):
    ready = ready_condition(adapter)
    return ready is not None and ready["status"] == "True"


def ready_condition(adapter):
    """None where it is about an earlier spec."""
    for each in adapter.get("status", {}).get("conditions", ()):
        if (each["type"], each["observedGeneration"]) == (
            "Ready",
            adapter["metadata"]["generation"],
        ):
            return each
    return None


def _has_served(adapter):
    is_deleted = "deletionTimestamp" in adapter["metadata"]
    return bool(adapter.get("status", {}).get("history")) and not is_deleted


def _is_everywhere(adapter):
    return "replicas" not in adapter["spec"] and "placement" not in adapter.get("status", {})


def stored_names(revisions):
    """Of the models' folders, and of the uploads that they were copied from."""
    builds = (build for each in revisions for build in each["builds"])
    parts = (part for build in builds for part in (build, build.get("engine", {})))
    return {part[field] for part in parts for field in ("model", "upload") if field in part}


def _ask(triton, name):
    try:
        (tensor,) = triton.infer(name, REQUEST | {"max_tokens": 1}, counted=False).values()
    except Refused:
        return None
    return int(tensor.item())
