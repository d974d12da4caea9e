"""The defaults and checks that the engines of all language models share."""

from triton_lora.builder.llm.probing import PROBE_TOKENS
from triton_lora.errors import Refusal

LONGEST_DEFAULT = 4096
TOKENS_PER_STEP = 8192


def require_room_for_probes(length: int) -> None:
    if length < PROBE_TOKENS:
        raise invalid_settings(
            f"maxSequenceLength is {length}, and probes need {PROBE_TOKENS}. Raise it"
        )


def invalid_settings(problem: str) -> Refusal:
    return Refusal("InvalidEngineSettings", f"{problem}.")
