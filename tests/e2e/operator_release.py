"""The operator's Helm release on the sandbox: its pods, its Lease and its metrics."""

import json
from contextlib import contextmanager
from itertools import groupby
from types import SimpleNamespace

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.charts.render import CHART, NAME
from tests.e2e.cluster import eventually


class Operator:
    def __init__(self, cluster, namespace="default"):
        self._kubectl, self._there = cluster.kubectl, f"--namespace={namespace}"
        self.values = json.loads(self.helm("get", "values", NAME, "--output=json"))

    def helm(self, *arguments, text=""):
        return self._kubectl(*arguments, self._there, text=text, program="helm")

    def install(self, *flags, **changes):
        values = json.dumps(self.values | changes)
        return self.helm("upgrade", "--install", NAME, str(CHART), "-f-", *flags, text=values)

    def pods(self):
        return self._kubectl.get(self._there, "pods", f"--selector=app.kubernetes.io/name={NAME}")[
            "items"
        ]

    def lease(self):
        return self._kubectl.get(self._there, f"lease/{NAME}")["spec"]

    @contextmanager
    def holders(self):
        """Each later holder of the Lease."""
        output = r'--output=jsonpath={.spec.holderIdentity}{"\n"}'
        with self._kubectl.stream("get", self._there, f"lease/{NAME}", "--watch", output) as watch:
            try:
                changes = (line.decode().strip() for line, _ in groupby(watch.stdout))
                assert next(changes)
                yield changes
            finally:
                watch.kill()

    def settled(self, count):
        """The leader's pod and then the others, once all are ready and one is at work."""
        self._kubectl(self._there, "rollout", "status", f"deployment/{NAME}", "--timeout=120s")

        def find():
            pods = self.pods()
            working = [value(each, "working") for each in pods]
            if len(pods) == count and None not in working and sum(working) == 1:
                return sorted(pods, key=lambda pod: -working[pods.index(pod)])
            return None

        return eventually(find)

    def log(self, pod):
        return [
            json.loads(each)
            for each in self._kubectl(self._there, "logs", name_of(pod)).splitlines()
        ]


def name_of(pod):
    return pod["metadata"]["name"]


def ask(pod, path, host=None):
    try:
        address = host or pod["status"]["podIP"]
        return urllib3.request("GET", f"http://{address}:8479{path}", retries=False, timeout=10)
    except (KeyError, urllib3.exceptions.HTTPError):
        return SimpleNamespace(status=None, data=b"")


def value(pod, metric, **labels):
    families = text_string_to_metric_families(ask(pod, "/metrics").data.decode())
    found = [
        each.value
        for family in families
        for each in family.samples
        if each.name == f"triton_lora_{metric}" and labels.items() <= each.labels.items()
    ]
    return sum(found) if found else None


def work_done(cluster):
    return cluster.jobs_created(), cluster.triton_logs().count("loading: ")
