"""A rollout's settings and progress."""

from typing import Annotated, Literal, Self

from pydantic import Field, WithJsonSchema

from triton_lora.api.model import Duration, Model, Time, cel, checked_by
from triton_lora.api.sources import RecordedUri

# A pattern, since before Kubernetes 1.34 a rule's matches() on this type exceeds the cost limit.
_SHARE = {"x-kubernetes-int-or-string": True, "maxLength": 4, "pattern": "^([1-9][0-9]?|100)%$"}
_COUNT_RULE = ("type(self) != int || self >= 1", "give a count from 1, or a share from 1% to 100%")
CountOrShare = Annotated[int | str, WithJsonSchema(_SHARE | cel(_COUNT_RULE))]


class Pause(Model):
    duration: Duration | None = None
    """How long to wait. Without it, the rollout waits until it is promoted."""


class Analysis(Model):
    duration: Duration = "2m"
    """The minimum time to measure for. A clear rise in errors fails the step sooner."""
    min_requests: Annotated[int, Field(ge=1, le=10**9)] = 100
    """The requests that each of the two revisions must get. Until then, the result is inconclusive
    and the analysis continues."""
    max_error_rate_increase: Annotated[float, Field(ge=0, le=1)] = 0.01
    """How far the new revision's error rate may exceed the old one's. 0.01 is one percentage
    point."""
    max_latency_ratio: Annotated[float, Field(ge=1, le=1000)] = 1.5
    """The highest allowed mean latency, as a multiple of the old revision's."""


class RolloutStep(Model):
    model_config = checked_by(
        "[has(self.replicas), has(self.pause), has(self.analysis)].exists_one(is, is)",
        "a step has exactly one of replicas, pause and analysis",
    )

    replicas: CountOrShare | None = None
    """How many replicas run the new revision after this step, such as `1` or `25%`."""
    pause: Pause | None = None
    """Wait for a duration. With `pause: {}`, wait until the rollout is promoted."""
    analysis: Analysis | None = None
    """Compare the switched replicas' errors and latency with the old revision's."""


Steps = Annotated[list[RolloutStep], Field(max_length=20)]


class RolloutSpec(Model):
    """Rollout settings. They have no schema defaults, which would hide the BaseModel's values."""

    steps: Steps | None = None
    """The canary steps of an update. All replicas switch after the last step, or at once if there
    are none. A first revision and a rollback skip the steps."""
    deadline: Duration | None = None
    """How long a step may overrun its own duration before all replicas are rolled back. Builds and
    manual pauses do not count. The default is 1h."""
    rollback_window: Duration | None = None
    """How long the previous revision stays loaded, so that a rollback need not load it. The default
    is 5m."""
    allow_interface_change: bool | None = None
    """Allow a revision with different inputs, outputs or labels, or a smaller maximum batch
    size."""
    allow_downtime: bool | None = None
    """Allow the only replica to unload the old revision before it loads the new one, if both do not
    fit in memory."""
    drain_quiet_period: Duration | None = None
    """How long a replica that is out of traffic must go without a request before the adapter is
    unloaded from it. The default is 10s."""
    drain_timeout: Duration | None = None
    """The longest wait for `drainQuietPeriod`. After it, clients that still hold a connection get
    errors. The default is 5m."""


class Traffic(Model):
    """Requests to one revision, as Triton's statistics count them."""

    succeeded: int = 0
    """The number of successful requests."""
    failed: int = 0
    """The number of failed requests."""
    microseconds: int = 0
    """The total time of the successful requests."""

    @property
    def requests(self) -> int:
        return self.succeeded + self.failed

    @property
    def error_rate(self) -> float:
        return self.failed / max(self.requests, 1)

    @property
    def mean_milliseconds(self) -> float:
        return self.microseconds / max(self.succeeded, 1) / 1000

    def plus(self, other: Self, sign: int = 1) -> "Traffic":
        return Traffic(
            succeeded=self.succeeded + sign * other.succeeded,
            failed=self.failed + sign * other.failed,
            microseconds=self.microseconds + sign * other.microseconds,
        )


class Counters(Model):
    front: Traffic = Traffic()
    """Requests to the alias, the model with the adapter's name, since its last switch."""
    reached: int = 0
    """The number of requests that reached the revision behind the alias."""
    revision: Traffic | None = None
    """Those requests in detail. They include the ones that call the revision by its own name."""


class Reading(Model):
    incarnation: str
    """The pod's uid and restart count."""
    counters: Counters
    """The pod's request counters when this step first read them."""


class Measurement(Model):
    new: Traffic = Traffic()
    """The canaries' requests during this step."""
    old: Traffic = Traffic()
    """The baseline: the requests to the old revision that the canaries are compared with."""
    readings: list[Reading] = []
    """Each pod's request counters at the start of the step."""


class Canary(Model):
    pod: str
    """The pod's name."""
    incarnation: str
    """The pod's uid and restart count when it was chosen."""
    before: Traffic = Traffic()
    """The old revision's requests on this pod before it became a canary."""

    @property
    def uid(self) -> str:
        return self.incarnation.partition("/")[0]


class Progress(Model):
    steps: Steps = []
    """The steps that apply to this rollout."""
    passed: int = 0
    """How many steps are done."""
    since: Time | None = None
    """When the current step began. Absent while the rollout cannot start or is suspended."""
    canaries: list[Canary] = []
    """The replicas that the steps so far have chosen to run the new revision."""
    measurement: Measurement | None = None
    """The figures of the latest analysis. They stay until the next analysis begins."""

    @property
    def step(self) -> RolloutStep | None:
        return self.steps[self.passed] if self.passed < len(self.steps) else None


RolloutOutcome = Literal["Progressing", "Succeeded", "Failed", "Aborted", "Superseded"]


class Rollout(Model):
    revision: str
    """The revision's id."""
    source: RecordedUri
    """The source address from the spec. A query string is replaced by its digest."""
    digest: str
    """Digest of the adapter's files."""
    rollback: bool = False
    """Whether the rollout returned to an earlier revision, and so skipped the steps."""
    started_at: Time
    """When the spec was first resolved to this revision."""
    ended_at: Time | None = None
    """When the rollout succeeded, failed, or was aborted or superseded."""
    outcome: RolloutOutcome = "Progressing"
    """How the rollout ended, or `Progressing` if it has not."""
    reason: str | None = None
    """Why the rollout failed, as one CamelCase word."""
    message: str | None = None
    """The start of the failure's message."""
