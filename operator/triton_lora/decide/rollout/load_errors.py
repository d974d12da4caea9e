"""What a failed load is put down to, and whether it is final."""

from triton_lora.backends.registry import rules_of
from triton_lora.decide.capacity.gpus import GPU_ADVICE
from triton_lora.decide.observation import Blame
from triton_lora.decide.rollout.faults import GPU_OUT_OF_MEMORY
from triton_lora.errors import Refusal, StoreError, TritonLoraError
from triton_lora.identity.manifests import StoredArtifact
from triton_lora.triton.errors import NoAnswer, TritonError, shows


def explain_load_error(
    error: TritonError, model: str, pod: str, stored: StoredArtifact, repository: str
) -> TritonLoraError:
    """Returns a Refusal where another try on this server would fail in the same way."""
    # The first line is the cause. A backend may add a stack trace.
    cause = error.message.strip().partition("\n")[0][:600]
    message = f"{model} does not load on pod {pod}: {cause}"
    backend = stored.artifact.recipe.engine.backend
    rules = rules_of(backend)
    if isinstance(error, NoAnswer):
        advice = "Triton stopped answering: see whether it crashed or ran out of memory."
        return TritonError("LoadFailed", f"{message}. {advice}")
    if shows(error, "out of memory"):
        advice = (
            "It is tried again when a model leaves the pod. Remove or place adapters, lower "
            "the engine's limits, or correct the pool's memoryBudgets or the base's memory."
        )
        return TritonError(GPU_OUT_OF_MEMORY, f"{message}. {advice}")
    if shows(error, "no GPU"):
        return Refusal("NoGpu", f"{message}. {GPU_ADVICE}")
    if mismatch := rules.mismatch(error.said, stored.artifact):
        advice = f"Then delete {stored.uri} and retry."
        return Refusal(mismatch.reason, f"{mismatch.message} {advice} {message}")
    if shows(error, "no backend"):
        advice = "Use a Triton image that has this backend, or change engine.backend."
        return Refusal("LoadFailed", f"{message} {advice}")
    if shows(error, "auto-complete"):
        advice = "Start Triton with --disable-auto-complete-config to see TensorRT's reason."
        return Refusal("LoadFailed", f"{message}. {advice}")
    if not shows(error, "repository"):
        return Refusal("LoadFailed", f"{message} {rebuild_advice(stored)}")
    advice = (
        f"Check that Triton's --model-repository is {repository}, that it may read it and that "
        f"it has the {backend} backend. Its log has the cause."
    )
    if rules.needs_gpu and not rules.generates_text:
        # Triton gives the same words for a model that needs a GPU, where it has none.
        advice += f" It may also have found no GPU. {GPU_ADVICE}"
    return TritonError("LoadFailed", f"{message}. {advice}")


def rebuild_advice(stored: StoredArtifact) -> str:
    return f"If the stored files are damaged, delete {stored.uri} and retry."


def blame_for(error: TritonLoraError) -> Blame:
    if isinstance(error, StoreError):
        return "store"
    if error.reason == GPU_OUT_OF_MEMORY:
        return "memory"
    return "artifact" if isinstance(error, Refusal) else "unclear"


def is_for_lack_of_store(error: TritonLoraError) -> bool:
    """Whether a switch failed because the operator, or only Triton, could not use the store."""
    is_damaged = isinstance(error, Refusal) and error.reason.startswith("Store")
    return isinstance(error, StoreError) or is_damaged or shows(error, "repository")
