"""The one way from an adapter to an artifact, for the Jobs, `build` and `export`.

The callers differ only in where the inputs come from and where the results go: the store, or
folders on the user's machine.
"""

from pathlib import Path

from triton_lora.api.recipe import Fit
from triton_lora.backends.registry import build_of
from triton_lora.builder.interface import BuildInputs, Built, Candidate
from triton_lora.builder.trained_on import require_trained_on
from triton_lora.identity.jobs import HubModel
from triton_lora.identity.parts import is_packing
from triton_lora.verification.probes import Probe


def check(candidate: Candidate, trained_on: HubModel | None) -> tuple[Fit, list[str]]:
    """Returns the adapter's fit and notes for the user. It needs no GPU and no export.

    `trained_on` is the base's address, or None if the user allows an adapter of another base.
    """
    if trained_on:
        given = (trained_on.uri, candidate.base.settings(), trained_on.endpoint)
        for entry in candidate.stack:
            require_trained_on(entry.path, entry.options, *given)
    return build_of(candidate.engine.backend).check_fit(candidate)


def read_samples(candidate: Candidate, fit: Fit, path: Path) -> list[Probe]:
    return build_of(candidate.engine.backend).read_samples(candidate, fit, path)


def build(inputs: BuildInputs, out: Path) -> Built:
    builder = build_of(inputs.recipe.engine.backend)
    if not is_packing(inputs.recipe):
        builder.require_toolchain(inputs.target)
    out.mkdir(parents=True, exist_ok=True)
    return builder.build(inputs, out)
