"""The cluster of KUBECONFIG, as its users and their clients see it."""

import json
from base64 import b64decode
from contextlib import ExitStack, contextmanager

import openai
import peft
import torch

from tests.e2e.cluster import CLASSIFIER, INPUTS, Version, eventually, message, triton_at
from tests.gateway.clients import calling, post
from tests.node.installation import PODS
from triton_lora.sandbox.kubectl import Kubectl
from triton_lora.sandbox.session import ClusterSession, has_settled, holds, manifest
from triton_lora.sandbox.traffic import Traffic

BASE = "e2e-bert"
CONNECTION_SECONDS = 2
# Longer than a connection lives, so that no client can go quiet on one and then use it again.
QUIET_SECONDS = 3


class Clients:
    """HTTP and gRPC, each on long-lived connections and on a new one for every request."""

    def __init__(self, *kinds):
        self._kinds = kinds

    def come_to_get_only(self, version):
        return all(each.await_only(version.name) for each in self._kinds)

    def have_had(self, version):
        return all(each.totals()[version.name] for each in self._kinds)

    @property
    def failures(self):
        return [failure for each in self._kinds for failure in each.failures]


class Cluster(ClusterSession):
    def __init__(self, s3, folder):
        super().__init__(Kubectl(None), s3)
        self._folder = folder
        self._greeted = {}
        """Each version's probabilities for the text `hello`."""
        self.namespace = self.kubectl.get("service/triton")["metadata"]["namespace"]

    def create_base(self, job_template):
        CLASSIFIER.write_base(self._folder / "base")
        base = manifest(
            "BaseModel",
            BASE,
            pool="triton",
            source={"uri": self.upload(self._folder / "base", "e2e/base")},
            engine={"backend": "onnxruntime"},
            memory="1Gi",
            rollout={"drainQuietPeriod": f"{QUIET_SECONDS}s"},
            build={"podTemplate": job_template},
        )
        self.kubectl.apply(base)

    def train(self, seed):
        """With the answer of PEFT's own unmerged model."""
        base, folder = self._folder / "base", self._folder / f"v{seed}"
        CLASSIFIER.write_adapter(base, folder, seed)
        (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhello\n")
        model = peft.PeftModel.from_pretrained(CLASSIFIER.load(base), folder).eval()
        with torch.no_grad():
            logits = model(**{name: torch.tensor(each) for name, each in INPUTS.items()}).logits
            self._greeted[folder.name] = model(torch.tensor([[2, 5, 3]])).logits[0].softmax(0)
        uri = self.upload(folder, f"e2e/{folder.name}")
        return Version(folder.name, uri, folder, logits.numpy())

    def apply(self, name, version, **spec):
        source = {"uri": version.uri}
        self.kubectl.apply(manifest("LoraAdapter", name, baseModel=BASE, source=source, **spec))

    def until(self, name, check):
        return next(filter(check, self.watch(f"lora/{name}")))

    def ready(self, name, check=lambda status: True):
        """The adapter's status."""
        adapter = self.until(
            name, lambda e: holds(e, "Stalled") or (has_settled(e) and check(e["status"]))
        )
        assert holds(adapter, "Ready"), message(adapter)
        return adapter["status"]

    def serve(self, name, version, **spec):
        self.apply(name, version, **spec)
        return self.ready(name)

    def annotate(self, target, key, value):
        self.kubectl("annotate", "--overwrite", target, f"triton-lora.dev/{key}={value}")

    def patch(self, target, **spec):
        self.kubectl("patch", target, "--type=merge", f"--patch={json.dumps({'spec': spec})}")

    def pods(self, count=PODS):
        """Addresses by name, once the pool is whole."""
        return eventually(lambda: len(found := self.ready_replicas()) == count and found)

    def host(self, service):
        return f"{service}.{self.namespace}.svc.cluster.local"

    def endpoints(self, service):
        """Conditions by pod."""
        selector = f"--selector=kubernetes.io/service-name={service}"
        slices = self.kubectl.get("endpointslices", selector)["items"]
        listed = [endpoint for each in slices for endpoint in each.get("endpoints") or ()]
        return {each["targetRef"]["name"]: each["conditions"] for each in listed}

    def traffic(self, service, name, versions, connection_seconds):
        def recognise(answer):
            return next((each.name for each in versions if each.gave(answer)), None)

        return Traffic([self.host(service)], name, INPUTS, recognise, connection_seconds)

    @contextmanager
    def clients(self, service, name, *versions):
        """Fails if a request does, from the first answer of `versions[0]` to the block's end."""
        self.await_route(service)
        with ExitStack() as stack:
            kinds = [self.traffic(service, name, versions, s) for s in (CONNECTION_SECONDS, 0)]
            clients = Clients(*map(stack.enter_context, kinds))
            assert clients.come_to_get_only(versions[0]), clients.failures[:5]
            yield clients
        assert not clients.failures, f"{len(clients.failures)} failed: {clients.failures[:5]}"

    def gateway_clients(self, name):
        """Each answer is the name of the version that PEFT gives it for."""
        key = b64decode(self.kubectl.get("secret/triton-gateway")["data"]["key"]).decode()
        url = f"http://{self.host('triton-gateway')}:8080/v1"
        # A connection for each request, since a pod that stops closes its idle ones.
        headers = {"Connection": "close"}
        client = openai.OpenAI(base_url=url, api_key=key, max_retries=0, default_headers=headers)

        def ask():
            probs = post(client, "/classify", model=name, input="hello")["data"][0]["probs"]
            known = self._greeted.items()
            return next((n for n, e in known if e.allclose(torch.tensor(probs), atol=1e-4)), None)

        return calling(ask, pause=0.1)

    def await_route(self, service):
        """DNS and kube-proxy learn of a new Service a moment after its adapter is ready."""

        def connects():
            with triton_at(self.host(service)) as triton:
                try:
                    return triton.is_server_live(client_timeout=1)
                except Exception:
                    return False

        eventually(connects)


def answered(address, name):
    """Triton's own count of requests, for each of the adapter's models on one pod."""
    with triton_at(address) as triton:
        models = triton.get_inference_statistics(client_timeout=30).model_stats
    ours = (each for each in models if each.name.partition("--")[0] == name)
    return {each.name: each.inference_stats.success.count for each in ours}


def holders(pods, name):
    return {pod for pod, address in pods.items() if answered(address, name)}


def await_requests(address, name, count=20):
    """Until that many more have reached this pod."""
    start = answered(address, name)[name]
    eventually(lambda: answered(address, name)[name] >= start + count, seconds=240)
