"""What the simulated Triton's models compute: each answers with a number that its weights hold."""

import json

import numpy as np

from triton_lora.identity.names import READINESS_MODEL, ROUTER
from triton_lora.identity.signature import Signature, TensorSpec
from triton_lora.router.version.routes import ROUTE_FILE, digest_in
from triton_lora.triton.config import ENGINE_PARAMETER

WEIGHTS = "weights.json"
"""`{"answer": 7}`. With null every request fails, and with anything but JSON the load does."""

SIGNATURE = Signature(
    inputs=[TensorSpec(name="x", datatype="FP32", dims=[1])],
    outputs=[TensorSpec(name="y", datatype="FP32", dims=[1])],
    max_batch_size=4,
)
REQUEST = {"x": np.zeros((1, 1), np.float32)}


class BackendError(Exception):
    pass


def weights(answer):
    return json.dumps({"answer": answer}).encode()


def tensor_answer(number):
    return {"y": np.full((1, 1), number, np.float32)}


def start_backend(config, files, repository, models):
    """Returns a function of a request's tensors and of a way to call another model."""
    if config.name == ROUTER:
        return lambda inputs, call: _route(inputs, call, repository, models)
    answer = None if config.name == READINESS_MODEL else _read(files)

    def run(inputs, call):
        if answer is None:
            raise BackendError("the model raised an exception")
        return tensor_answer(answer)

    return run


def _read(files):
    try:
        return json.loads(files[f"1/{WEIGHTS}"])["answer"]
    except (KeyError, ValueError):
        raise BackendError("the weights cannot be read") from None


def _route(inputs, call, repository, models):
    """As if the engine always had evicted the adapter, so every request needs its folder."""
    ending = f"--{digest_in(inputs)}"
    revisions = (
        name
        for name, model in models.items()
        if name.endswith(ending) and ENGINE_PARAMETER in model.config.parameters
    )
    files = next(filter(None, map(repository, revisions)), None)
    if files is None:
        raise BackendError(f"the repository has no revision *{ending}")
    route = json.loads(files[f"1/{ROUTE_FILE}"])
    number = call(route["engine"])["y"].item()
    if route["task_id"] is not None:
        if (own := _read(files)) is None:
            raise BackendError("the engine refuses the adapter")
        number += own
    return {"text_output": np.array([[str(int(number)).encode()]], np.object_)}
