"""What the operator relies on in the API server: versions, finalizers, owners and selectors."""

import json
import marshal
import re
from collections import Counter, defaultdict
from functools import cache
from hashlib import blake2b

from tests.simulation.stand_ins.clock import seconds, stamp
from triton_lora.api.crds import KINDS
from triton_lora.kube.client import Conflict, Gone

_KINDS = {kind.plural: kind.kind for kind in KINDS} | {
    "configmaps": "ConfigMap",
    "jobs": "Job",
    "namespaces": "Namespace",
    "nodes": "Node",
    "pods": "Pod",
    "secrets": "Secret",
    "services": "Service",
    "endpointslices": "EndpointSlice",
}
_REQUIREMENT = re.compile(r"(!?)([^ ,=!]+)(?:=([^,]*)| (in|notin) \(([^)]*)\))?")


class ApiServer:
    """It has one namespace. A stored object is never changed, only replaced."""

    def __init__(self):
        self.version = 0
        self.listeners = []
        """Each gets the type of the event, the plural and the object."""
        self.delivered = Counter()
        """The events that the operator's watches have received, by plural and name."""
        self._events, self._replaced = [], []
        self._objects = defaultdict(dict)
        self._past = defaultdict(list)

    def get(self, plural, name):
        return self._objects[plural].get(name)

    def as_of(self, time, plural, name):
        return next((old for until, old in self._past[plural, name] if until > time), None) or (
            self.get(plural, name)
        )

    def events_after(self, version):
        return self._events[int(version) :]

    def before(self, changed):
        """Returns what this version of an object has replaced, if anything."""
        return self._replaced[int(changed["metadata"]["resourceVersion"]) - 1]

    def list(self, plural, labels=""):
        found = sorted(self._objects[plural].items())
        return [each for _, each in found if matches(each, labels)]

    def create(self, plural, body):
        name = body["metadata"]["name"]
        if self.get(plural, name):
            raise Conflict(409, f"{plural} {name} already exists")
        life = f"{plural}/{name}/{len(self._past[plural, name])}"
        metadata = {
            "namespace": "default",
            "uid": blake2b(life.encode(), digest_size=8).hexdigest(),
            "generation": 1,
            "creationTimestamp": stamp(),
        }
        created = merged({"kind": _KINDS[plural], "metadata": metadata}, body)
        return self._store("ADDED", plural, created)

    def patch(self, plural, name, change):
        old = self._require(plural, name, change.get("metadata", {}))
        return self._update(plural, old, merged(old, change))

    def replace(self, plural, name, part, value, guard=None):
        old = self._require(plural, name, guard or {})
        return self._update(plural, old, old | {part: value})

    def delete(self, plural, name, guard=None):
        old = self._require(plural, name, guard or {})
        if not old["metadata"].get("finalizers"):
            return self._remove(plural, old)
        if "deletionTimestamp" in old["metadata"]:
            return old
        marks = {"deletionTimestamp": stamp(), "generation": old["metadata"]["generation"] + 1}
        return self.patch(plural, name, {"metadata": marks})

    def _require(self, plural, name, guard):
        if (found := self.get(plural, name)) is None:
            raise Gone(404, f"{plural} {name} not found")
        if guard.get("resourceVersion") not in (None, found["metadata"]["resourceVersion"]):
            raise Conflict(409, "the object has been modified")
        return found

    def _update(self, plural, old, new):
        metadata = new["metadata"]
        if new == old:
            return old
        if "deletionTimestamp" in metadata and not metadata.get("finalizers"):
            return self._remove(plural, new)
        generation = metadata["generation"] + (new.get("spec") != old.get("spec"))
        new = new | {"metadata": metadata | {"generation": generation}}
        return self._store("MODIFIED", plural, new)

    def _remove(self, plural, old):
        gone, uid = self._store("DELETED", plural, old), old["metadata"]["uid"]
        for other in list(self._objects):
            for each in self.list(other):
                owners = each["metadata"].get("ownerReferences", [])
                left = [owner for owner in owners if owner["uid"] != uid]
                if left != owners and left:
                    self.patch(other, name_of(each), {"metadata": {"ownerReferences": left}})
                elif left != owners:
                    self.delete(other, name_of(each))
        return gone

    def _store(self, event, plural, new):
        self.version += 1
        name = name_of(new)
        new = new | {"metadata": new["metadata"] | {"resourceVersion": str(self.version)}}
        if old := self._objects[plural].pop(name, None):
            self._past[plural, name].append((seconds(), old))
        if event != "DELETED":
            self._objects[plural][name] = new
        self._events.append((event, plural, new))
        self._replaced.append(old)
        for listener in list(self.listeners):
            listener(event, plural, new)
        return new


def name_of(found):
    return found["metadata"]["name"]


def as_sent(body):
    """Returns what the server would parse, and fails on what JSON cannot hold."""
    return json.loads(json.dumps(body))


def copied(value):
    """A deep copy, several times faster than by `copy` or `json`."""
    return marshal.loads(marshal.dumps(value))


def merged(old, change):
    """A JSON merge patch."""
    if not isinstance(change, dict):
        return change
    old = old if isinstance(old, dict) else {}
    new = old | {key: merged(old.get(key), value) for key, value in change.items()}
    return {key: value for key, value in new.items() if value is not None}


def matches(found, selector):
    labels = found["metadata"].get("labels", {})
    for key, allowed, is_negated in _requirements(selector):
        if (labels.get(key) in allowed if allowed else key in labels) == is_negated:
            return False
    return True


@cache
def _requirements(selector):
    return [
        (key, (value or values) and (value or values).split(","), bool(bang) or verb == "notin")
        for bang, key, value, verb, values in _REQUIREMENT.findall(selector)
    ]
