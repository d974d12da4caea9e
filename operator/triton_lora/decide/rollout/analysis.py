"""The canaries' errors and latency against the old revision's, from Triton's statistics."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Literal

from triton_lora.api.adapter import AdapterStatus
from triton_lora.api.rollout import Analysis, Counters, Measurement, Progress, Reading, Traffic
from triton_lora.decide.pods import AdapterPod

Verdict = Literal["passed", "inconclusive", "errors", "latency"]

# The figures are looked at every few seconds, so two standard errors would often be reached.
_STANDARD_ERRORS = 3
# The two counts also differ by the requests under way, and by the operator's own probes.
_PROBES = 8


def traffic_between(start: Counters, end: Counters) -> Traffic:
    """Returns the requests between two readings.

    It combines two counts, because a python model counts an error that it returns as a success, and
    the alias counts each failure twice.
    """
    seen = end.front.plus(start.front, -1)
    unanswered = max(end.reached - start.reached - seen.succeeded, 0)
    seen = seen.replace(failed=min(seen.failed, unanswered))
    if start.revision and end.revision:
        own = end.revision.plus(start.revision, -1)
        # The gateway and `use_triton` call the revision by its own name, to keep an answer on it.
        if own.requests > seen.requests + _PROBES:
            return own
    return seen


def measure(
    pods: Sequence[AdapterPod],
    status: AdapterStatus,
    progress: Progress,
    rule: Analysis,
    is_due: bool,
) -> Measurement:
    names = {canary.pod for canary in progress.canaries}
    canaries = [pod for pod in pods if pod.name in names]
    # Another type of GPU would be faster or slower with any revision.
    targets = {pod.replica.target for pod in canaries}
    peers = [
        e
        for e in pods
        if e.role == "active" and e.name not in names and e.replica.target in targets
    ]
    earlier = progress.measurement.readings if progress.measurement else []
    starts = {each.incarnation: each.counters for each in earlier}
    readings, sums = [], []
    for group, revision in ((canaries, status.candidate), (peers, status.current)):
        total = Traffic()
        for pod in group:
            if not pod.points_at(revision):
                continue
            incarnation, counters = pod.replica.incarnation, pod.models.counters
            start = starts.get(incarnation, counters)
            # The counts begin again when anyone reloads the alias or the revision.
            if counters.front.requests < start.front.requests or counters.reached < start.reached:
                start = counters
            readings.append(Reading(incarnation=incarnation, counters=start))
            total = total.plus(traffic_between(start, counters))
        sums.append(total)
    new, old = sums
    # Without enough traffic on other replicas, the baseline is the canaries' own before the switch.
    if not peers or (is_due and old.requests < rule.min_requests):
        past = reduce(Traffic.plus, (canary.before for canary in progress.canaries), Traffic())
        old = max(old, past, key=lambda each: each.requests)
    return Measurement(new=new, old=old, readings=readings)


def judge(measured: Measurement, rule: Analysis, is_due: bool) -> Verdict:
    new, old = measured.new, measured.old
    if new.requests < rule.min_requests:
        return "inconclusive"
    if old.requests < rule.min_requests:
        # Without a baseline, fail only a revision that fails most requests, and more than the old.
        allowed = max(0.5, old.error_rate + rule.max_error_rate_increase)
        return "errors" if new.error_rate > allowed else "inconclusive"
    excess = new.error_rate - old.error_rate
    if excess > rule.max_error_rate_increase:
        # If the old revision never fails, the excess cannot be chance.
        is_clear = old.failed == 0 or excess >= _STANDARD_ERRORS * _standard_error(new, old)
        return "errors" if is_clear else "inconclusive"
    if not (is_due and new.succeeded and old.succeeded):
        return "inconclusive"
    is_slow = new.mean_milliseconds > old.mean_milliseconds * rule.max_latency_ratio
    return "latency" if is_slow else "passed"


def explain(measured: Measurement, rule: Analysis, verdict: Verdict) -> str:
    new, old = measured.new, measured.old
    if verdict == "latency":
        return (
            f"The canaries took {new.mean_milliseconds:.3g} ms on average and the old revision "
            f"{old.mean_milliseconds:.3g} ms, where maxLatencyRatio is {rule.max_latency_ratio:g}."
        )
    limit = (
        f"maxErrorRateIncrease is {rule.max_error_rate_increase:g}"
        if verdict == "errors"
        else f"minRequests is {rule.min_requests}"
    )
    return (
        f"The canaries failed {new.failed} of {new.requests} requests and the old revision "
        f"{old.failed} of {old.requests}, where {limit}."
    )


def _standard_error(new: Traffic, old: Traffic) -> float:
    rate = new.plus(old).error_rate
    return math.sqrt(rate * (1 - rate) * (1 / new.requests + 1 / old.requests))
