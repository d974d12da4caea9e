"""Checks an export against the library that the adapter was trained with.

Probes come from the export, so they cannot reveal a fault in it, such as a size that tracing
baked in or an input that the library would have passed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from triton_lora.api.recipe import Precision
from triton_lora.builder.onnx.description import Graph
from triton_lora.builder.onnx.evaluation import Evaluator, mapped
from triton_lora.builder.onnx.tracing import Served
from triton_lora.builder.probes.rounding import widened
from triton_lora.builder.tasks.definition import sample_inputs
from triton_lora.errors import Refusal
from triton_lora.verification.probes import Tensors

# As a share of the output. Rounding makes about 1e-6 in fp32 and 3e-3 in fp16.
_TOLERANCE = {"fp32": 1e-3, "fp16": 1e-1, "bf16": 1e-1}
# Past the local attention windows of encoders, which a short text never leaves.
_LONG_TEXT = 300
_WIDER_TYPE = "It needs a wider type: try bf16 where fp16 overflows, or else fp32."
_NO_SEGMENTS = (
    "Its tokenizer's token_type_ids do not follow from the token ids. If training passed none, or "
    "only zeros to a BERT, set engine.textPairs to false."
)
_TEXTS = ["Who wrote it?", "It rained."]
_SECOND_TEXTS = ["Ada wrote it in May.", "So we left."]


@dataclass(frozen=True)
class KnownAnswer:
    request: str
    """What was asked, in words."""
    inputs: Tensors
    outputs: Tensors
    real_tokens: Any = None
    """Where set, only these positions count. What a model makes of padding is of no use."""
    advice: str = "Check that its weights are finite; if so, it cannot be served through ONNX."


def ask_torch(served: Served) -> list[KnownAnswer]:
    """Returns requests of other shapes than the traced one, with the torch model's answers."""
    random = np.random.default_rng(1)
    requests = {"a batch": sample_inputs(served.inputs, 3, lambda axis: axis.probed[0], random)}
    if "attention_mask" in requests["a batch"]:
        requests["a long text"] = sample_inputs(
            served.inputs, 1, lambda axis: min(axis.largest, _LONG_TEXT), random
        )
    with torch.no_grad():
        return [
            KnownAnswer(name, inputs, _arrays(served(*map(torch.from_numpy, inputs.values()))))
            for name, inputs in requests.items()
        ]


def ask_library(served: Served, tokenizer: Any, with_pairs: bool) -> Iterator[KnownAnswer]:
    """Calls the model as its users do, with the tokenizer's whole output and no wrapper of ours."""
    model, (ids, *others) = served.model, served.inputs
    if tokenizer is None or [each.name for each in others] != ["attention_mask"]:
        return
    # transformers classifies a decoder's batch only if the config names the padding token.
    can_pad = tokenizer.pad_token_id is not None and not hasattr(model, "score")
    rows = slice(None if can_pad else 1)
    requests = {"tokenized texts": [_TEXTS[rows]]}
    if with_pairs:
        requests["pairs of texts"] = [_TEXTS[rows], _SECOND_TEXTS[rows]]
    for request, texts in requests.items():
        encoded = tokenizer(*texts, padding=can_pad, return_tensors="pt")
        tokens = encoded["input_ids"]
        _, longest = ids.shape(1, lambda axis: axis.largest)
        if not 0 < tokens.shape[1] <= longest or tokens.max() >= (ids.choices or 0):
            continue  # the tokenizer is not this model's, or the model is a toy
        if not with_pairs or getattr(model.config, "type_vocab_size", 2) < 2:
            encoded.pop("token_type_ids", None)
        mask = encoded.get("attention_mask", torch.ones_like(tokens))
        with torch.no_grad():
            outputs = _arrays(model(**encoded))
        inputs = _arrays({"input_ids": tokens, "attention_mask": mask})
        known = KnownAnswer(request, inputs, outputs, mask.numpy().astype(bool))
        yield replace(known, advice=_NO_SEGMENTS) if "token_type_ids" in encoded else known


def check_graph(graph: Graph, precision: Precision, known: list[KnownAnswer], out: Path) -> None:
    stored = graph.stored(out)
    if precision == "bf16":
        evaluator = Evaluator(widened(out / graph.file))
        weights = {name: tensor.read() for name, tensor in stored.items()}
    else:
        evaluator, weights = Evaluator(out / graph.file), mapped(stored)
    for answer in known:
        for name, actual in evaluator.run(answer.inputs, weights).items():
            wanted = answer.outputs.get(name)
            if wanted is not None and not _agree(actual, wanted, answer, _TOLERANCE[precision]):
                advice = answer.advice if precision == "fp32" else _WIDER_TYPE
                raise Refusal(
                    "ExportFailed",
                    f"In {precision}, the exported base does not give the right {name} for "
                    f"{answer.request}. {advice}",
                )


def _agree(actual: Any, wanted: Any, answer: KnownAnswer, tolerance: float) -> bool:
    if actual.shape != wanted.shape:
        return False
    if answer.real_tokens is not None and wanted.shape[:2] == answer.real_tokens.shape:
        actual, wanted = actual[answer.real_tokens], wanted[answer.real_tokens]
    return bool(np.linalg.norm(actual - wanted) <= tolerance * np.linalg.norm(wanted))


def _arrays(tensors: Any) -> Tensors:
    return {name: each.numpy() for name, each in tensors.items() if torch.is_tensor(each)}
