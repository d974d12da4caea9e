"""The sandbox as the tests use it: as a user would, plus a few ways to break things."""

import hashlib
import itertools
import json
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import peft
import torch
import tritonclient.grpc

from tests.builder.tiny_models import TINY_MODELS, text
from tests.e2e.processes import process_of, supervisor_of
from triton_lora.errors import Outage
from triton_lora.sandbox import workloads
from triton_lora.sandbox.session import Session, condition, has_settled, holds, manifest
from triton_lora.sandbox.traffic import PROTOCOLS, Traffic
from triton_lora.store.s3 import Bucket

GPUS = ("L4", "A100")
CLASSIFIER = TINY_MODELS["text-classification"]
INPUTS = text(np.random.default_rng(0))


@dataclass(frozen=True)
class Version:
    name: str
    uri: str
    folder: object
    logits: np.ndarray

    def gave(self, answer):
        return np.allclose(answer["logits"], self.logits, atol=1e-4)


def eventually(check, seconds=90, longest_pause=0.4):
    """Polls what cannot be watched. Returns the first true result."""
    deadline, pause = time.monotonic() + seconds, 0.05
    while not (result := check()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(pause)
        # Most checks start a kubectl, which slows down what they wait for.
        pause = min(pause * 1.3, longest_pause)
    return result


def reason(resource, type="Ready"):
    return condition(resource, type).get("reason")


def message(resource, type="Ready"):
    return condition(resource, type).get("message", "")


def triton_at(host):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return tritonclient.grpc.InferenceServerClient(f"{host}:8001", channel_args=options)


def admin_headers(state):
    """Returns the headers of a gRPC call to the restricted API of the pool `triton`."""
    return {f"triton-grpc-protocol-{workloads.KEY_HEADER}": state.api_key}


class Cluster(Session):
    def __init__(self, state, folder):
        super().__init__(state)
        self.folder = folder
        self.store = Bucket("models", state.s3)
        self._is_warm = False
        self._seeds = itertools.count(1)
        self._shared = defaultdict(self.train)
        self.base_folder = folder / "bert"
        CLASSIFIER.write_base(self.base_folder)
        self.base_uri = self.upload(self.base_folder, "bases/bert")

    def train(self):
        """Returns a new adapter, with the answer of PEFT's own unmerged model."""
        seed = next(self._seeds)
        folder = self.folder / f"adapter-{seed}"
        CLASSIFIER.write_adapter(self.base_folder, folder, seed)
        model = peft.PeftModel.from_pretrained(CLASSIFIER.load(self.base_folder), folder).eval()
        with torch.no_grad():
            logits = model(**{name: torch.tensor(each) for name, each in INPUTS.items()}).logits
        return Version(folder.name, self.upload(folder, folder.name), folder, logits.numpy())

    def shared(self, number=0):
        """Returns an adapter that other tests use too, so that its build is usually stored.

        A test that needs a build Job, or changes the adapter's files or artifact, calls `train`.
        """
        return self._shared[number]

    def base(self, name="bert", pool="triton", **spec):
        return manifest(
            "BaseModel", name, **{"pool": pool, "source": {"uri": self.base_uri}} | spec
        )

    def adapter(self, name, uri, base="bert", **spec):
        return manifest("LoraAdapter", name, **{"baseModel": base, "source": {"uri": uri}} | spec)

    def until(self, target, check):
        return next(filter(check, self.watch(target)))

    def settle(self, name, uri, **spec):
        self.kubectl.apply(self.adapter(name, uri, **spec))
        return self.until(f"lora/{name}", has_settled)

    def serve(self, name, uri, **spec):
        adapter = self.settle(name, uri, **spec)
        assert holds(adapter, "Ready"), message(adapter)
        self._is_warm |= adapter["spec"]["baseModel"] == "bert"
        return adapter

    def retry(self, target):
        self.kubectl("annotate", "--overwrite", target, f"triton-lora.dev/retry={time.time()}")

    def hosts(self, app="triton", count=2):
        def ready():
            found = list(self.ready_replicas(app).values())
            return found if len(found) == count else None

        return eventually(ready)

    def answers(self, name, inputs=INPUTS, hosts=None):
        """Returns an answer from each replica over each protocol."""
        answers = []
        for host, protocol in itertools.product(hosts or self.hosts(), PROTOCOLS.values()):
            with closing(protocol(host)) as client:
                answers.append(client.infer(name, inputs))
        return answers

    def answers_as(self, name, version, hosts=None):
        return all(version.gave(answer) for answer in self.answers(name, hosts=hosts))

    def traffic(self, name, *versions, hosts=None):
        return self.traffic_of(name, versions, hosts)

    def traffic_of(self, name, versions, hosts=None, **options):
        """Returns traffic that accepts these versions' answers. The list may grow as it runs."""

        def recognise(answer):
            return next((each.name for each in versions if each.gave(answer)), None)

        return Traffic(hosts or self.hosts(), name, INPUTS, recognise, **options)

    def loaded(self, host, name):
        with triton_at(host) as triton:
            models = triton.get_inference_statistics(client_timeout=10).model_stats
        return {m.name for m in models if m.name.partition("--")[0].endswith(name)}

    def events(self, name):
        found = self.kubectl.get("events", f"--field-selector=involvedObject.name={name}")
        return [event["reason"] for event in found["items"]]

    def operator_writes(self):
        """(verb, resource, name), from the API server's audit log."""
        lines = (self.state.logs / "audit.log").read_text().splitlines()
        return [
            (each["verb"], each["objectRef"]["resource"], each["objectRef"].get("name", ""))
            for each in map(json.loads, lines)
            if each["responseStatus"]["code"] < 300
        ]

    def jobs_created(self):
        return [name for *write, name in self.operator_writes() if write == ["create", "jobs"]]

    def builds_started(self):
        return sum("-build-" in name for name in self.jobs_created())

    def next_pod(self, step):
        """Waits for a Job's pod of this step that has not ended, and returns it."""

        def find():
            pods = self.kubectl.get("pods", f"--selector=triton-lora.dev/step={step}")["items"]
            live = (p for p in pods if p["status"]["phase"] in ("Pending", "Running"))
            return next((p for p in live if "deletionTimestamp" not in p["metadata"]), None)

        return eventually(find, longest_pause=0.05)

    def log_of(self, build):
        found = self.store.objects(build["log"].removeprefix("s3://models/"))
        return "".join(self.store.read(each.key).decode() for each in found)

    def alias_target(self, host, name):
        with triton_at(host) as triton:
            return triton.get_model_config(name).config.ensemble_scheduling.step[0].model_name

    def warm_up(self):
        """Makes sure that the store has the export of `bert`, which `start_triton` copies."""
        if not self._is_warm:
            self.serve("warm", self.shared().uri)
            self.kubectl("delete", "lora/warm")

    def triton_logs(self):
        return "".join(self.kubectl("logs", pod) for pod in self.ready_replicas())

    def restart_operator(self):
        """Returns once the new operator has reconciled a resource created after all others."""
        self.kubectl("delete", "pod", "--selector=app.kubernetes.io/name=triton-lora-operator")
        self.kubectl.apply(self.base("sentinel", pool="triton", source={"uri": "s3://./"}))
        self.until("basemodel/sentinel", has_settled)
        self.kubectl("delete", "basemodel/sentinel")

    @contextmanager
    def no_operator(self):
        selector = "--selector=app.kubernetes.io/name=triton-lora-operator"
        self.kubectl("scale", "deployment/triton-lora-operator", "--replicas=0")
        self.kubectl("wait", "pod", selector, "--for=delete", "--timeout=60s")
        try:
            yield
        finally:
            self.kubectl("scale", "deployment/triton-lora-operator", "--replicas=1")

    def operator_log(self):
        return self.kubectl("logs", "deployment/triton-lora-operator")

    def api_server_is_ready(self):
        try:
            return self.kubectl("get", "--raw=/readyz")
        except Outage:
            return False

    def supervisor(self):
        return supervisor_of(self.state)

    def process_of(self, pod):
        return process_of(self.state, pod)

    @contextmanager
    def frozen(self, pod):
        process = eventually(lambda: self.process_of(pod), longest_pause=0.05)
        process.suspend()
        try:
            yield
        finally:
            if process.is_running():
                process.resume()

    @contextmanager
    def store_down(self, until_ready=True):
        self.kubectl("scale", "deployment/minio", "--replicas=0")
        self.kubectl("wait", "pod", "--selector=app=minio", "--for=delete", "--timeout=60s")
        try:
            yield
        finally:
            self.kubectl("scale", "deployment/minio", "--replicas=1")
            eventually(self._store_answers)
            if until_ready:
                self.until("tritonpool/triton", lambda pool: holds(pool, "Ready"))

    def _store_answers(self):
        try:
            return self.store.read("triton/.triton-lora/format.json")
        except Exception:
            return False

    def artifacts(self, pool="triton"):
        """Manifests by key."""
        keys = [each.key for each in self.store.objects(f"{pool}/.triton-lora/artifacts/")]
        return {k: json.loads(self.store.read(k)) for k in keys if k.endswith("/manifest.json")}

    def artifact_of(self, adapter, pool="triton"):
        revision = adapter["status"].get("candidate") or adapter["status"]["history"][0]
        (found,) = [
            (k, a) for k, a in self.artifacts(pool).items() if a["recipe"] == revision["recipe"]
        ]
        return found

    def spoil(self, adapter, files, pool="triton"):
        """Replaces files of the adapter's artifact, and their digests, as a faulty build would."""
        key, artifact = self.artifact_of(adapter, pool)
        for name, data in files.items():
            file = artifact["files"][name]
            file |= {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
            self.store.write(f"{pool}/{file['key']}", data)
        self.store.write(key, json.dumps(artifact).encode())

    def start_triton(self, name, replicas=2, state=None, **options):
        """Starts replicas with their own store, copies the exports to it, and returns their pool.

        By default they use Triton's own S3 reader and have an open API.
        """
        state = state or self.state
        for each in self.store.objects("triton/.triton-lora/"):
            if "/exports/" in each.key or each.key.endswith("format.json"):
                self.store.copy(each.key, each.key.replace("triton", name, 1))
        store = f"s3://models/{name}"
        self.kubectl.apply(workloads.triton(state, name, replicas, store, **options))
        shared = {key: options[key] for key in ("sidecar", "restricted") if key in options}
        return workloads.pool(state, name, store, **shared)
