"""Which of a replica's shared engines, and which folders of its local repository, may go."""

from collections.abc import Mapping, Set

from triton_lora.identity.names import ENGINE_PREFIX, READINESS_MODEL, adapter_of


def unheld_engines(loaded: Set[str], held: Set[str]) -> set[str]:
    """`held` has the models that actions under way are about to use."""
    return {each for each in loaded if each.startswith(ENGINE_PREFIX)} - held


def spare_engines(loaded: Set[str], held: Set[str], engines: Mapping[str, str | None]) -> set[str]:
    """`engines` has the engine of each revision whose config could be read."""
    # One that cannot be read is leaving, or being reloaded. The next read tells which.
    if any(adapter_of(each) != each and each not in engines for each in loaded):
        return set()
    return unheld_engines(loaded, held).difference(engines.values())


def folders_to_keep(loaded: Set[str], held: Set[str]) -> set[str] | None:
    """None stands for all: a Triton that has restarted is about to need the same files again."""
    return {*loaded, *held} if READINESS_MODEL in loaded else None
