"""Two replicas behind the relay. One adapter is updated under faults, and another stands by."""

import itertools
from contextlib import contextmanager

import psutil

from tests.e2e.cluster import eventually, message
from triton_lora.identity.names import trial_alias
from triton_lora.sandbox.node.container import log_file
from triton_lora.sandbox.session import holds
from triton_lora.sandbox.traffic import WRONG_ANSWER

POOL, SUBJECT, BYSTANDER = "chaos", "subject", "bystander"
OPERATOR = "--selector=app.kubernetes.io/name=triton-lora-operator"
# So that the old revision is unloaded while the faults go on.
ROLLOUT = {"rollbackWindow": "0s"}


class Arena:
    def __init__(self, cluster, relay):
        self.cluster, self.relay = cluster, relay
        self.wanted, self._versions = {}, {SUBJECT: [], BYSTANDER: []}
        relayed = {"ports": cluster.state.ports | {"s3": relay.server_address[1]}}
        cluster.warm_up()
        pool = cluster.start_triton(POOL, state=cluster.state.model_copy(update=relayed))
        cluster.kubectl.apply(pool, cluster.base(POOL, pool=POOL))
        cluster.hosts(POOL)
        self.hosts = cluster.ready_replicas(POOL)
        """By pod. A container that is killed comes back in the same pod."""
        version = cluster.train()
        for name in (SUBJECT, BYSTANDER):
            self.update(name, version)
        self.await_health()

    def remove(self):
        kubectl = self.cluster.kubectl
        kubectl("delete", "lora", SUBJECT, BYSTANDER, "--timeout=60s")
        kubectl("delete", "basemodel,tritonpool,deployment", POOL, "--timeout=60s")

    def update(self, name=SUBJECT, version=None):
        version = self.wanted[name] = version or self.cluster.train()
        self._versions[name].append(version)
        self.cluster.kubectl.apply(self.cluster.adapter(name, version.uri, POOL, rollout=ROLLOUT))

    def adapter(self, name=SUBJECT):
        return self.cluster.kubectl.get(f"lora/{name}")

    def await_ready(self, name=SUBJECT):
        """Nothing here needs a person, so no state on the way may ask for one."""

        def is_ready(adapter):
            assert not holds(adapter, "Stalled"), message(adapter, "Stalled")
            return holds(adapter, "Ready") and adapter["status"]["pods"] == "2/2"

        return self.cluster.until(f"lora/{name}", is_ready)

    def answers_rightly(self, name, *pods):
        hosts = [self.hosts[pod] for pod in pods or self.hosts]
        try:
            return self.cluster.answers_as(name, self.wanted[name], hosts)
        except Exception:
            return False

    def await_health(self):
        for name in self.wanted:
            self.await_ready(name)
            assert self.answers_rightly(name)
        self.cluster.hosts(POOL)

    @contextmanager
    def under_traffic(self):
        """Yields a set for the (adapter, pod) pairs whose requests a fault has to fail.

        Any other failure fails the test, as does a wrong answer anywhere, or a fault that stays.
        """
        for name, version in self.wanted.items():
            self._versions[name] = [version]
        hosts, excused = list(self.hosts.values()), set()
        with self._traffic(SUBJECT, hosts) as subject, self._traffic(BYSTANDER, hosts) as bystander:
            traffic = {SUBJECT: subject, BYSTANDER: bystander}
            assert all(each.await_only(self.wanted[name].name) for name, each in traffic.items())
            yield excused
            self.await_health()
            assert all(each.await_only(self.wanted[name].name) for name, each in traffic.items())
        for name, each in traffic.items():
            hit = [f" to {self.hosts[pod]}: " for adapter, pod in excused if adapter == name]
            assert [e for e in each.failures if not any(host in e for host in hit)] == []
            assert [e for e in each.failures if WRONG_ANSWER in e] == []

    def _traffic(self, name, hosts):
        return self.cluster.traffic_of(name, self._versions[name], hosts)

    def other(self, pod):
        (found,) = self.hosts.keys() - {pod}
        return found

    def triton(self, pod):
        return self.cluster.process_of(self.cluster.kubectl.get(f"pod/{pod}"))

    def triton_log(self, pod):
        return log_file(self.cluster.state, "default", pod, POOL).read_text(errors="replace")

    def operator(self):
        (pod,) = self.cluster.kubectl.get("pods", OPERATOR)["items"]
        return eventually(lambda: self.cluster.process_of(pod), longest_pause=0.05)

    def api_server(self):
        def find():
            running = self.cluster.supervisor().children()
            return next((each for each in running if _name_of(each) == "kube-apiserver"), None)

        return eventually(find, longest_pause=0.05)

    def downloading(self):
        """Matches what Triton sends in the middle of a load of the subject."""
        return lambda request: (
            request.from_triton
            and request.method == "GET"
            and f"/{SUBJECT}--" in request.path
            and request.path.endswith("/1/model.onnx")
        )

    def switching_to(self, pod):
        """Matches what that Triton sends while it reloads the subject's alias, from now on.

        It looks at the target's folder for each alias, and the trial alias's load comes first.
        """
        triton, trial = self.triton(pod), f"successfully loaded '{trial_alias(SUBJECT)}'"
        before = self.triton_log(pod).count(trial)
        return lambda request: (
            request.from_triton
            and f"{SUBJECT}--" in request.path
            and self.triton_log(pod).count(trial) > before
            and has_sent(triton, request)
        )

    def sender_of(self, request):
        (pod,) = (pod for pod in self.hosts if has_sent(self.triton(pod), request))
        return pod


def has_sent(process, request):
    try:
        return any(each.laddr == request.sender for each in process.net_connections("tcp4"))
    except psutil.Error:
        return False


def nth(number, matches):
    """Only that one of the requests that match, counted from 1."""
    seen = itertools.count(1)
    return lambda request: matches(request) and next(seen) == number


def _name_of(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE and process.name()
    except psutil.Error:
        return None
