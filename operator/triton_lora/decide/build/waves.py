"""Throttles a base's Jobs: a limit on parallel ones, and a halt after repeated failures.

Both are computed from Jobs and status in the cluster, so they survive a restart.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from triton_lora.api.adapter import AdapterStatus, LoraAdapter, Revision
from triton_lora.api.conditions import Failure
from triton_lora.api.recipe import Recipe, Target
from triton_lora.decide.actions import RunJob
from triton_lora.decide.observation import Wave
from triton_lora.decide.state import State

_OWN_FAULTS = ("Aborted", "InvalidSamples", "NameTaken")


@dataclass(frozen=True)
class Throttled:
    jobs: tuple[RunJob, ...]
    held: dict[str, State]
    """Why each other Job may not start, by name."""
    awaits: frozenset[str]
    """The kinds of Job that are waiting for a slot."""


def is_rebuild(status: AdapterStatus, recipe: Recipe) -> bool:
    """Whether a serving adapter is built again for a new base, engine setting or target.

    Only rebuilds can halt, so that one user's broken upload stops nobody else's builds.
    """
    served = status.current and status.current.recipe
    adapters = (recipe.adapter, recipe.options, recipe.stack)
    return bool(served and (served.adapter, served.options, served.stack) == adapters)


def throttle(wanted: Sequence[RunJob], status: AdapterStatus, wave: Wave | None) -> Throttled:
    if wave is None:
        return Throttled(tuple(wanted), {}, frozenset())
    running, jobs, held, awaits = dict(wave.running), [], {}, set()
    for run in wanted:
        step = run.request.step.name
        if run.name in running:
            jobs.append(run)
        elif halt := _halt(run, status, wave.adapters):
            held[run.name] = halt
        elif list(running.values()).count(step) >= _slots(run):
            held[run.name] = _queued(run)
            awaits.add(step)
        else:
            running[run.name] = step
            jobs.append(run)
    return Throttled(tuple(jobs), held, frozenset(awaits))


def _slots(run: RunJob) -> int:
    limit = run.base.spec.build.max_parallel
    # One is kept free, so that an urgent fix does not wait behind an upgrade.
    return max(limit - 1, 1) if run.background else limit


def _queued(run: RunJob) -> State:
    base = run.base
    message = (
        f"Waiting for one of the {base.spec.build.max_parallel} {run.request.step.name} slots "
        f"of the BaseModel {base.name} (build.maxParallel)."
    )
    return State("progressing", "Queued", message)


def _halt(run: RunJob, status: AdapterStatus, adapters: Sequence[LoraAdapter]) -> State | None:
    if run.rebuilds is None:
        return None
    recipe, target = run.rebuilds
    changes_recipe = status.current is not None and status.current.recipe != recipe
    failures, successes = {}, 0
    for adapter in adapters:
        # An adapter that has not yet seen the base's change still shows its earlier failure.
        if adapter.status.wave == status.wave:
            outcome = _outcome(adapter.status, recipe, target, changes_recipe)
            if isinstance(outcome, Failure):
                failures[adapter.name] = outcome
            successes += outcome is True
    if len(failures) < run.base.spec.build.max_failures or successes > len(failures):
        return None
    first = min(failures)
    message = (
        f"Rebuilds of the BaseModel {run.base.name} have halted after repeated failures. Correct "
        f"or retry the BaseModel, or raise its build.maxFailures. The adapter {first} failed "
        f"with: {failures[first].message}"
    )
    return State("stalled", "WaveHalted", message)


def _outcome(
    status: AdapterStatus, recipe: Recipe, target: Target, changes_recipe: bool
) -> Failure | bool:
    """Returns the same rebuild's failure for another adapter, True for success, else False."""

    def is_alike(revision: Revision) -> bool:
        own = revision.recipe
        return (own.base, own.engine) == (recipe.base, recipe.engine) and is_rebuild(status, own)

    candidate, failure = status.candidate, status.failure
    if changes_recipe and candidate and failure and failure.reason not in _OWN_FAULTS:
        is_new = status.current is not None and candidate.recipe != status.current.recipe
        if is_new and is_alike(candidate):
            return failure
    if status.current and is_alike(status.current) and (build := status.current.build_for(target)):
        faults = (each for each in status.faults if each.model == build.model and not each.retry_at)
        return build.failure or next(faults, True)
    return False
