"""Which of a replica's shared models, and which folders of its local repository, may go."""

import re
from collections.abc import Mapping, Set

from triton_lora.identity.names import READINESS_MODEL, SHARED_MODEL, adapter_of


def unheld_shared(loaded: Set[str], held: Set[str]) -> set[str]:
    """`held` has the models that actions under way are about to use."""
    return {each for each in loaded if re.fullmatch(SHARED_MODEL, each)} - held


def spare_models(loaded: Set[str], held: Set[str], called: Mapping[str, Set[str]]) -> set[str]:
    """`called` has the models that each revision calls, if its config could be read."""
    # One that cannot be read is leaving, or being reloaded. The next read tells which.
    if any(adapter_of(each) != each and each not in called for each in loaded):
        return set()
    return unheld_shared(loaded, held).difference(*called.values())


def folders_to_keep(loaded: Set[str], held: Set[str]) -> set[str] | None:
    """None stands for all: a Triton that has restarted is about to need the same files again."""
    return {*loaded, *held} if READINESS_MODEL in loaded else None
