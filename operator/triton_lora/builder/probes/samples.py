"""Reads a user's samples, and refuses those that the model could not be sent."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from triton_lora.builder.tasks.definition import NUMPY_TYPES, Input
from triton_lora.lora.formats.files import open_weights
from triton_lora.sources.filetypes import file_type
from triton_lora.verification.probes import Probe, split_probe
from triton_lora.verification.samples import invalid_samples

# Each is sent to every replica before it gets traffic.
MAX_ROWS = 256
# What a tokenizer gives beside the token ids. The served model works out the segments itself.
_FROM_TOKENIZERS = {
    "attention_mask",
    "length",
    "num_truncated_tokens",
    "offset_mapping",
    "overflow_to_sample_mapping",
    "overflowing_tokens",
    "special_tokens_mask",
    "token_type_ids",
}


def read_samples(path: Path, inputs: Sequence[Input], max_batch_size: int) -> list[Probe]:
    samples = [_sample(each, inputs) for each in _entries(path)]
    rows = sum(len(sample.inputs[inputs[0].name]) for sample in samples)
    if not 0 < rows <= MAX_ROWS:
        raise invalid_samples(f"hold {rows} rows: give 1 to {MAX_ROWS}")
    return [part for sample in samples for part in split_probe(sample, max_batch_size)]


def _entries(path: Path) -> Iterator[dict[str, Any]]:
    """Yields each sample's inputs and outputs together, by name."""
    if file_type(path) in ("safetensors", "pickle"):
        tensors = open_weights(path, "InvalidSamples").tensors
        yield {name: tensor.read() for name, tensor in tensors.items()}
        return
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise invalid_samples(f"are neither safetensors nor JSON: {error}") from error
    for entry in document if isinstance(document, list) else [document]:
        is_pair = isinstance(entry, dict) and entry.keys() == {"inputs", "outputs"}
        if not (is_pair and all(isinstance(part, dict) for part in entry.values())):
            raise invalid_samples(
                'must each be {"inputs": {name: values}, "outputs": {name: values}}'
            )
        yield entry["inputs"] | entry["outputs"]


def _sample(entry: Mapping[str, Any], inputs: Sequence[Input]) -> Probe:
    unsent = _FROM_TOKENIZERS - {each.name for each in inputs}
    tensors = {name: _numbers(name, values) for name, values in entry.items() if name not in unsent}
    sent, sizes = {}, dict[str, int]()
    for each in inputs:
        if each.name not in tensors:
            raise invalid_samples(
                f"lack {each.name}: the inputs are {', '.join(e.name for e in inputs)}"
            )
        sent[each.name] = _as_input(each, tensors.pop(each.name))
        _check_shape(each, sent[each.name].shape, sizes)
    if not tensors:
        raise invalid_samples("name no output: add the model's answer to each")
    for name, tensor in tensors.items():
        if (
            tensor.shape[:1] != (sizes["batch"],)
            or not tensor.reshape(len(tensor), -1).any(1).all()
        ):
            raise invalid_samples(
                f"must have a row of {name}, not all zero, for each row of the inputs"
            )
    return Probe(sent, {}, {name: each.astype(np.float32) for name, each in tensors.items()})


def _numbers(name: str, values: Any) -> Any:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise invalid_samples(
            f"have {name} that is no array of numbers with rows of one length"
        ) from error
    if not (array.size and (np.abs(array) <= np.finfo(np.float32).max).all()):
        raise invalid_samples(f"have {name} that is empty or not finite")
    return array


def _as_input(each: Input, values: Any) -> Any:
    with np.errstate(invalid="ignore"):
        sent = values.astype(NUMPY_TYPES[each.datatype])
    if each.datatype == "INT64" and (sent != values).any():
        raise invalid_samples(f"have {each.name} with values that are not whole numbers")
    if each.choices and not 0 <= sent.min() <= sent.max() < each.choices:
        raise invalid_samples(
            f"have {each.name} outside 0 to {each.choices - 1}: use the base's tokenizer"
        )
    return sent


def _check_shape(each: Input, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
    low = each.shape(1, lambda axis: axis.smallest)
    high = each.shape(MAX_ROWS, lambda axis: axis.largest)
    if len(shape) != len(low) or not all(
        a <= b <= c for a, b, c in zip(low, shape, high, strict=True)
    ):
        raise invalid_samples(
            f"have {each.name} of shape {list(shape)}, and the model takes {list(low)} to "
            f"{list(high)}, with the batch first"
        )
    for axis, size in zip(("batch", *each.dims), shape, strict=True):
        name = getattr(axis, "name", axis)
        if isinstance(name, str) and sizes.setdefault(name, size) != size:
            raise invalid_samples(
                f"have {each.name} with a {name} of {size}, and others of {sizes[name]}"
            )
