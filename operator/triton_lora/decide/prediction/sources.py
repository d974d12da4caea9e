"""Answers for snapshot and inspect Jobs from what earlier ones found.

Where no Job has seen the files, a placeholder stands for their digest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from triton_lora.api.adapter import Revision
from triton_lora.api.conditions import Failure
from triton_lora.api.recipe import Fit, Recipe
from triton_lora.api.sources import Source, SourceAccess
from triton_lora.backends.registry import rules_of
from triton_lora.identity.jobs import Fetch, InspectStep, JobResult, SnapshotStep

_PLACEHOLDER = "unseen:"


class SourceRead(NamedTuple):
    """A source that a Job of this pool would read, and how."""

    pool: str
    source: Source
    access: SourceAccess


def is_placeholder(digest: str) -> bool:
    return digest.startswith(_PLACEHOLDER)


@dataclass
class SourceJobs:
    revisions: Sequence[Revision]
    """Those of all adapters in the namespace."""
    missing: Mapping[SourceRead, Failure]
    reads: list[SourceRead] = field(default_factory=list)
    """Filled with what the Jobs would read."""

    def snapshot(self, pool: str, step: SnapshotStep) -> JobResult:
        source = step.fetch.source
        if not step.completes and (failure := self._read(pool, step.fetch)):
            return JobResult(failure=failure)
        return JobResult(digest=step.completes or _digest(source), resolved=source.uri)

    def inspect(self, pool: str, step: InspectStep) -> JobResult:
        known = self.inspected(step)
        # Files that have been inspected before are read from the store.
        stack = step.stack or []
        fetches = [None if known or step.pinned else step.fetch, step.samples]
        fetches += [each.fetch for each in stack if not each.pinned]
        failures = [self._refusal(step), *(self._read(pool, each) for each in fetches if each)]
        if failure := next(filter(None, failures), None):
            return JobResult(failure=failure)
        samples = _digest(step.samples.source) if step.samples else None
        return JobResult(
            digest=step.pinned or _digest(step.fetch.source),
            fit=known.fit if known else self._likely_fit(step),
            stack=[each.pinned or _digest(each.fetch.source) for each in stack],
            samples_digest=samples,
            samples_key=samples,
        )

    def inspected(self, step: InspectStep) -> Recipe | None:
        """Returns a recipe that holds the result of the same inspection, if one has run before."""
        digest = step.pinned or step.fetch.source.digest
        stack = [each.pinned or each.fetch.source.digest for each in step.stack or ()]
        for recipe in self._on_same_base(step):
            if recipe.adapter == digest and stack == [e.adapter for e in recipe.stack or ()]:
                return recipe
        return None

    def _on_same_base(self, step: InspectStep) -> list[Recipe]:
        recipes = (each.recipe for each in self.revisions if each.recipe.base == step.base)
        # The fit of a classifier differs between the modes.
        alike = (e for e in recipes if e.takes_factors == step.packs)
        return [each for each in alike if step.task in (None, each.fit.task)]

    def _likely_fit(self, step: InspectStep) -> Fit:
        """Guesses the fit of another adapter of the base, so that the two share an engine."""
        for recipe in self._on_same_base(step):
            if recipe.engine.backend == step.engine.backend:
                return recipe.fit
        is_llm = rules_of(step.engine.backend).generates_text
        return Fit(task=step.task or ("causal-lm" if is_llm else "feature-extraction"))

    def _refusal(self, step: InspectStep) -> Failure | None:
        """Returns what the Job is sure to refuse, if the base is known to be a built engine."""
        engine = next((each for each in self._on_same_base(step) if each.fit.prebuilt), None)
        if engine and step.mode is None:
            message = (
                "The base is an engine, which nothing can be merged into. Set mode: Runtime with "
                f"the backend {engine.engine.backend}, or name the Hugging Face model as the base."
            )
            return Failure(reason="BaseIsEngine", message=message)
        if engine and step.samples is None:
            message = "The base is an engine, with no weights to compute answers from. Add samples."
            return Failure(reason="SamplesRequired", message=message)
        return None

    def _read(self, pool: str, fetch: Fetch) -> Failure | None:
        self.reads.append(read := SourceRead(pool, fetch.source, fetch.access))
        return self.missing.get(read)


def _digest(source: Source) -> str:
    return source.digest or _PLACEHOLDER + source.uri
