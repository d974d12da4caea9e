"""Triton's errors. All matching of its wording is here."""

import re
from collections.abc import Container
from typing import Literal

from triton_lora.errors import TritonLoraError

Symptom = Literal[
    "polling",
    "out of memory",
    "no GPU",
    "no backend",
    "auto-complete",
    "repository",
    "unreadable config",
    "unreadable model",
    "dead process",
    "model in transit",
    "TLS",
]
_WORDING: dict[Symptom, str] = {
    "polling": "not allowed if polling is enabled",
    # As CUDA, TensorRT, Triton's backend, onnxruntime and cuBLAS or cuDNN word it.
    "out of memory": "(?i)out ?of ?memory|(unable|failed) to allocate memory|_ALLOC_FAILED",
    "no GPU": (
        "no GPUs are available|does not support GPUs|driver version is insufficient|no CUDA-capable"
    ),
    "no backend": "unable to find backend library",
    "auto-complete": "unable to load plan file to auto complete",
    "repository": "failed to poll|s3://|MetaData for bucket",
    "unreadable config": "failed to poll",
    "unreadable model": "load failed for model",
    "dead process": "not healthy",
    "model in transit": "Request for unknown model",
    "TLS": "(?i)ssl|tls|certificate|peer name|verification|security handshaker",
}
_RESTRICTED = re.compile(r"protocol is restricted, expecting header '([^']{0,100})'")


class TritonError(TritonLoraError):
    """A call to Triton has failed. `said` is the text of its own answer, if it gave one."""

    def __init__(self, reason: str, message: str, said: str = "") -> None:
        super().__init__(reason, message)
        self.said = said


class NoAnswer(TritonError):
    """The call was cut off, so it may still take effect."""


class Disconnected(NoAnswer):
    pass


class NotFound(TritonError):
    """Triton has no such model loaded."""


class WrongControlMode(TritonError):
    pass


class AccessRefused(TritonError):
    pass


def answered(text: str) -> TritonError:
    return TritonError("TritonError", text, said=text)


def shows(error: BaseException | None, symptom: Symptom) -> bool:
    """Returns whether Triton's own words, in this error or in its cause, show the symptom."""
    if isinstance(error, TritonError) and re.search(_WORDING[symptom], error.said):
        return True
    return error is not None and shows(error.__cause__, symptom)


def is_disconnection(error: BaseException) -> bool:
    return any(isinstance(each, Disconnected) for each in (error, error.__cause__))


def without_ensembles(text: str) -> str:
    """Returns a model's own error, without the names of the ensembles that passed it on."""
    return re.sub(r"^(in ensemble '[^']*', )+", "", text)


def error_of(
    status: str, message: str, address: str, uses_tls: bool, headers: Container[str]
) -> TritonError:
    """Translates a gRPC status and its message. `headers` are those for which we have a key."""
    answer = answered(message)
    if shows(answer, "polling"):
        return WrongControlMode(
            "WrongControlMode",
            "Triton refuses to load models: start it with --model-control-mode=explicit.",
        )
    if status.endswith(("DEADLINE_EXCEEDED", "CANCELLED")):
        return NoAnswer("ReplicaUnreachable", message)
    if status.endswith("NOT_FOUND"):
        return NotFound("TritonError", message, said=message)
    if not status.endswith(("UNAVAILABLE", "UNKNOWN")):
        return answer
    if restricted := _RESTRICTED.search(message):
        return _refusal(restricted[1], headers)
    if uses_tls and shows(answer, "TLS"):
        cause = message.rpartition(f"{address}: ")[2].rstrip(".")
        return Disconnected(
            "TlsFailed",
            f"TLS with Triton at {address} fails: {cause}. Check that it runs with "
            "--grpc-use-ssl, and that spec.tls fits its certificate.",
        )
    if status.endswith("UNKNOWN"):
        return answer
    return Disconnected("ReplicaUnreachable", message, said=message)


def _refusal(header: str, headers: Container[str]) -> AccessRefused:
    name = header.removeprefix("triton-grpc-protocol-")
    if header not in headers:
        fix = f"set spec.restrictedApi, with the header {name} and a Secret that has the key."
    else:
        fix = (
            "it was started with another key than that of spec.restrictedApi.secretRef. "
            "Restart the pod, or put that key into the Secret as previousKey. Triton must get "
            "its key without a line break at the end."
        )
    return AccessRefused("AccessRefused", f"Triton's restricted API refuses the operator: {fix}")
