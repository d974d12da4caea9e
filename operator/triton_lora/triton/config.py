"""Triton model configs, built as protobuf messages so that no name is ever pasted into text."""

import json
from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2 as schema

from triton_lora.api.adapter import PARTS_ANNOTATION
from triton_lora.api.model import GROUP, Json
from triton_lora.api.serving import ServingSettings
from triton_lora.identity.signature import Signature, TensorSpec

# Aliases that are already loaded carry this name, so it cannot change.
_ALIAS_PARAMETER = f"{GROUP}/front"
_ALIAS_FORMAT = "1"
ENGINE_PARAMETER = f"{GROUP}/engine"
_MANAGED_PARAMETER = f"{GROUP}/managed"
HEALTH_INPUT = "health"
"""An engine with this input answers it at once, or with an error if it has died."""
# Clients read these two.
_LABELS_PARAMETER = f"{GROUP}/labels"
_REVISION_PARAMETER = f"{GROUP}/revision"

# An ensemble needs a version folder. Sending one also keeps Triton from listing the store while
# it holds the lock that every inference request needs.
ALIAS_FILES = {"file:1/.keep": b""}
READINESS_FILES = {
    "file:1/model.py": (
        b"class TritonPythonModel:\n"
        b"    def execute(self, requests):\n"
        b"        raise RuntimeError('the readiness model takes no requests')\n"
    )
}


def model_config_text(
    name: str,
    backend: str,
    signature: Signature,
    serving: ServingSettings,
    revision: str | None = None,
    kind: str = "KIND_AUTO",
) -> str:
    """Returns a complete config, so that Triton need not open an engine to fill anything in.

    `revision` is for a model that clients call without an alias.
    """
    config, batching = _bare_config(name, signature), serving.dynamic_batching
    config.backend = backend
    if revision:
        config.parameters[_REVISION_PARAMETER].string_value = revision
    config.instance_group.add(count=serving.instances, kind=kind)
    if batching.enabled and signature.max_batch_size:
        config.dynamic_batching.SetInParent()
        config.dynamic_batching.max_queue_delay_microseconds = batching.max_queue_delay_microseconds
        config.dynamic_batching.preferred_batch_size.extend(batching.preferred_batch_sizes)
    return as_text(config)


def member_config(name: str, signature: Signature) -> str:
    """Returns the config of a runtime adapter's small model, of which a pod may hold hundreds."""
    config = _bare_config(name, signature)
    config.backend = "onnxruntime"
    config.instance_group.add(count=1)
    # By default each session starts a thread for each core, and doubles its GPU arena to grow it.
    config.parameters["intra_op_thread_count"].string_value = "1"
    # Where the batch sets the size, doubling wastes less: each exact region would be kept.
    if -1 not in signature.outputs[0].dims:
        config.parameters["arena_extend_strategy"].string_value = "1"
    return as_text(config)


def alias_config(
    name: str, target: str, signature: Signature, revision: str, parts: str | None = None
) -> str:
    """Returns a one-step ensemble that passes every tensor to and from `target`."""
    config = _alias(name, target, signature, revision)
    if parts:
        config.parameters[PARTS_ANNOTATION].string_value = parts
    return _as_json(config)


def alias_config_text(name: str, target: str, signature: Signature, revision: str) -> str:
    return as_text(_alias(name, target, signature, revision))


def _alias(name: str, target: str, signature: Signature, revision: str) -> Any:
    config = passing_on(name, target, signature)
    config.parameters[_ALIAS_PARAMETER].string_value = _ALIAS_FORMAT
    config.parameters[_REVISION_PARAMETER].string_value = revision
    return config


def passing_on(name: str, target: str, signature: Signature) -> Any:
    tensors = [each.name for each in signature.inputs], [each.name for each in signature.outputs]
    return ensemble_config(name, {target: tensors}, signature)


def ensemble_config(
    name: str,
    steps: Mapping[str, tuple[list[str], list[str]]],
    signature: Signature,
    revision: str | None = None,
) -> Any:
    """`steps` has each model's inputs and outputs. Tensors of one name are connected."""
    config = _bare_config(name, signature)
    config.platform = "ensemble"
    for model, (inputs, outputs) in steps.items():
        step = config.ensemble_scheduling.step.add(model_name=model, model_version=-1)
        step.input_map.update(zip(inputs, inputs, strict=True))
        step.output_map.update(zip(outputs, outputs, strict=True))
    if revision:
        config.parameters[_REVISION_PARAMETER].string_value = revision
    return config


def alias_target(config: Json) -> str | None:
    """Returns the model that an alias points to, or None if this is not one of our aliases."""
    if _ALIAS_PARAMETER not in config.get("parameters", {}):
        return None
    return str(config["ensemble_scheduling"]["step"][0]["model_name"])


def alias_revision(config: Json) -> str | None:
    """Returns the revision that an alias names. One that release 0.2 loaded names none."""
    return _parameter(config, _REVISION_PARAMETER)


def _parameter(config: Json, name: str) -> str | None:
    return config.get("parameters", {}).get(name, {}).get("string_value") or None


def runs_on_cpu(config: Json) -> bool | None:
    """Returns whether Triton put a loaded model on the CPU, or None for an ensemble."""
    if not config or "ensemble_scheduling" in config:
        return None
    return any(each.get("kind") == "KIND_CPU" for each in config.get("instance_group", ()))


def signature_of(config: Json) -> Signature:
    """Returns the signature of a loaded model, from the config that Triton reports."""
    parsed = json_format.ParseDict(config, schema.ModelConfig())

    def spec(tensor: Any) -> TensorSpec:
        return TensorSpec(
            name=tensor.name,
            datatype=schema.DataType.Name(tensor.data_type).removeprefix("TYPE_"),
            dims=list(tensor.dims),
            optional=getattr(tensor, "optional", False) or None,
        )

    return Signature(
        inputs=list(map(spec, parsed.input)),
        outputs=list(map(spec, parsed.output)),
        max_batch_size=parsed.max_batch_size,
        labels=json.loads(parsed.parameters[_LABELS_PARAMETER].string_value or "null"),
    )


def as_managed(config: str) -> str:
    """Marks a shared model's config as the operator's. `export` writes models of such names too."""
    mark = schema.ModelConfig()
    mark.parameters[_MANAGED_PARAMETER].string_value = "true"
    return config + as_text(mark)


def is_managed(config: Json) -> bool:
    return _parameter(config, _MANAGED_PARAMETER) is not None


def called_by(config: Json) -> set[str]:
    """Returns the models that a model calls, as steps or through the router."""
    steps = config.get("ensemble_scheduling", {}).get("step", ())
    names = (*(step["model_name"] for step in steps), _parameter(config, ENGINE_PARAMETER))
    return set(filter(None, names))


def reports_health(config: Json) -> bool:
    return any(each["name"] == HEALTH_INPUT for each in config.get("input", ()))


def readiness_config(name: str) -> str:
    flag = [TensorSpec(name="unused", datatype="BOOL", dims=[1])]
    config = _bare_config(name, Signature(inputs=flag, outputs=flag, max_batch_size=0))
    config.backend = "python"
    config.instance_group.add(kind=schema.ModelInstanceGroup.KIND_CPU, count=1)
    return _as_json(config)


def _bare_config(name: str, signature: Signature) -> Any:
    config = schema.ModelConfig(name=name, max_batch_size=signature.max_batch_size)
    for tensors, specs in ((config.input, signature.inputs), (config.output, signature.outputs)):
        for spec in specs:
            tensor = tensors.add(name=spec.name, data_type=f"TYPE_{spec.datatype}", dims=spec.dims)
            if spec.optional:
                tensor.optional = True
    if signature.labels is not None:
        config.parameters[_LABELS_PARAMETER].string_value = json.dumps(signature.labels)
    return config


def _as_json(config: Any) -> str:
    return json_format.MessageToJson(config, preserving_proto_field_name=True)


def reloadable(config: Json) -> str:
    """Converts a config that Triton reports into the form that a load takes."""
    return _as_json(json_format.ParseDict(config, schema.ModelConfig()))


def optional_inputs(datatypes: dict[str, str]) -> list[TensorSpec]:
    return [TensorSpec(name=n, datatype=t, dims=[1], optional=True) for n, t in datatypes.items()]


def streaming_config(name: str, backend: str, signature: Signature) -> Any:
    config = _bare_config(name, signature)
    config.backend = backend
    config.model_transaction_policy.decoupled = True
    config.instance_group.add(kind="KIND_CPU", count=1)
    return config


def as_text(config: Any) -> str:
    return text_format.MessageToString(config)
