"""What every backend that generates text asks of an adapter, and takes from it."""

from collections.abc import Callable

from triton_lora.api.recipe import Task
from triton_lora.builder.bases import Base
from triton_lora.builder.interface import Candidate
from triton_lora.builder.llm.tokens import TOKENIZER_FILE, Vocabulary, named_token
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.plan import MergePlan, require_nothing_kept

TASK: Task = "causal-lm"


def require_task(candidate: Candidate) -> None:
    if candidate.task not in (None, TASK):
        raise Refusal(
            "WrongTask",
            f"The task is {candidate.task}, and {candidate.engine.backend} serves only {TASK}. "
            "Use another backend.",
        )


def require_generation(candidate: Candidate, plan: MergePlan) -> None:
    if plan.task_type not in (None, "CAUSAL_LM"):
        raise Refusal(
            "WrongTask",
            f"The adapter was trained for {plan.task_type}, and {candidate.engine.backend} serves "
            f"only {TASK}. Use another backend.",
        )
    require_nothing_kept(plan)


def as_trained(base: Base, plan: MergePlan) -> BaseIndex:
    """Returns the base's index with the settings of training, for a merged engine."""
    return base.index.replace(config=base.index.config | plan.settings)


def vocabulary_for(base: Base, plan: MergePlan) -> Vocabulary:
    """Returns the tokenizer of a merged model: the adapter's, where it brings or needs one."""
    needs_own = "vocab_size" in plan.config_changes
    if needs_own and not plan.owns_folder:
        raise Refusal(
            "TokenizerMissing",
            "The adapter changes the vocabulary, and a file that is named alone brings no "
            "tokenizer. Name the folder that holds both.",
        )
    if needs_own or plan.companion(TOKENIZER_FILE):
        return Vocabulary(plan.folder, "adapter")
    return Vocabulary(base.settings())


def served_vocabulary(candidate: Candidate) -> Vocabulary:
    if candidate.mode:
        return Vocabulary(candidate.base.settings())
    return vocabulary_for(candidate.base, candidate.plan())


def merged_end_ids(base: Base, merged: Vocabulary) -> list[int]:
    """Adds the tokenizer's end token, which is the only record of one that training changed."""
    ids, end = merged.end_ids(), merged.role("eos_token")
    if end and end != named_token(base.settings(), "eos_token"):
        ids = list(dict.fromkeys([*ids, merged.ids[end]]))
    return ids


def require_shared_tokenizer(
    base: Base, plan: MergePlan, refusal: Callable[[str, str], Refusal]
) -> None:
    """Refuses a runtime adapter whose tokenizer differs from the base's, but for padding.

    `refusal` takes the cause, and a fix other than merging if there is one.
    """
    shared = Vocabulary(base.settings())
    if not plan.owns_folder:
        return
    own = Vocabulary(plan.folder, "adapter") if plan.companion(TOKENIZER_FILE) else shared
    differing = {token for token, number in own.ids.items() if shared.ids.get(token) != number}
    if differing := differing - {own.role("pad_token")}:
        cause = f"The adapter's tokenizer differs from the base's, as in {min(differing)!r:.40}"
        raise refusal(cause, "")
    end = named_token(plan.folder, "eos_token")
    if end in own.ids and end != shared.role("eos_token") and own.ids[end] not in shared.end_ids():
        cause = f"The adapter ends its answers with {end!r:.40}, and the base does not"
        raise refusal(cause, "add it to the base's generation_config.json")
