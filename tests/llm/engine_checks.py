"""What must hold on TensorRT-LLM. `make test-gpu` runs it on the real one, and CI on the stand-ins.

Each check exports a repository, and starts Triton on it with the flags that the export wrote.
"""

from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from tritonclient.grpc import InferInput
from tritonclient.utils import InferenceServerException

from tests.llm import tiny
from tests.llm.server import triton_server
from tests.llm.tiny import ENDING_PROMPT, PROMPTS, TOKENS, Reference
from triton_lora.api.recipe import EngineSettings, LoraSupport
from triton_lora.api.serving import LoraCache, ServingSettings
from triton_lora.backends.tensorrt_llm.files import LORA_CONFIG_FILE, LORA_WEIGHTS_FILE
from triton_lora.export.contents import Contents
from triton_lora.export.repository import export_repository

ADAPTERS = {
    "all-modules": {},
    "query-value": {"target_modules": ["q_proj", "v_proj"]},
    "rank-stabilised": {"r": 8, "use_rslora": True, "alpha_pattern": {"down_proj": 3}},
}


@dataclass(frozen=True)
class Trained:
    base: Path
    adapters: dict[str, Path]
    references: dict[str, Reference]

    @classmethod
    def write(cls, folder: Path, family="llama", **config):
        base = tiny.write_base(folder / "base", family, **config)
        adapters = {
            name: tiny.write_adapter(base, folder / name, seed, **lora)
            for seed, (name, lora) in enumerate(ADAPTERS.items(), start=1)
        }
        references = {name: Reference(base, adapter) for name, adapter in adapters.items()}
        texts = {each.answer(PROMPTS[0]).text for each in (Reference(base), *references.values())}
        assert len(texts) == len(adapters) + 1, "a mix-up of adapters must show"
        return cls(base, adapters, references)

    def assert_serves(self, server, name, model=None, **more):
        for prompt in (*PROMPTS, ENDING_PROMPT):
            answer = server.generate(model or name, prompt, TOKENS, **more)
            assert answer["text_output"] == self.references[name].answer(prompt).text
            assert answer["finish_reason"] == ("stop" if prompt == ENDING_PROMPT else "length")


def engine_request(prompt_ids, max_tokens, task_id) -> dict:
    """As the router sends it."""
    return {
        "input_ids": np.int32([prompt_ids]),
        "input_lengths": np.int32([[len(prompt_ids)]]),
        "request_output_len": np.int32([[max_tokens]]),
        "streaming": np.array([[True]]),
        "lora_task_id": np.uint64([[task_id]]),
    }


def check_merged(trained: Trained, out: Path, precision: str, tritonserver: str | None):
    """Without `tritonserver`, it runs on the stand-ins."""
    names = ("all-modules", "query-value")
    engine = EngineSettings(backend="tensorrt-llm", precision=precision)
    adapters = {name: str(trained.adapters[name]) for name in names}
    contents = Contents(str(trained.base), adapters, engine, stand_in=tritonserver is None)
    with triton_server(None, export_repository(contents, out).flags, tritonserver) as server:
        for name in names:
            trained.assert_serves(server, name)


def check_runtime(trained: Trained, out: Path, precision: str, tritonserver: str | None):
    contents = Contents(
        str(trained.base),
        {name: str(adapter) for name, adapter in trained.adapters.items()},
        EngineSettings(backend="tensorrt-llm", precision=precision, lora=LoraSupport(max_rank=8)),
        # It is raised to the least that is safe, which is two of the three adapters.
        serving=ServingSettings(lora_cache=LoraCache(host_memory="1Ki")),
        mode="Runtime",
        stand_in=tritonserver is None,
    )
    export = export_repository(contents, out)
    first, second, third = trained.adapters
    (engine,) = {served.engine for served in export.adapters.values()}

    def ask_engine(name, **weights):
        prompt = trained.references[name].tokenizer.encode(PROMPTS[1]).ids
        request = engine_request(prompt, TOKENS, export.adapters[name].task_id) | weights
        responses = server.stream(engine, request)
        return [token for each in responses for token in each["output_ids"].ravel().tolist()]

    def ids_of(name):
        return trained.references[name].answer(PROMPTS[1]).ids

    with triton_server(None, export.flags, tritonserver) as server:
        for name in (first, second, third):
            trained.assert_serves(server, name)

        # The third has evicted the first, and calling the first by name brings it back.
        miss = f"LoRA task {export.adapters[first].task_id} not found in cache"
        with pytest.raises(InferenceServerException, match=miss):
            ask_engine(first)
        trained.assert_serves(server, first)
        assert ask_engine(first) == ids_of(first)

        # Other weights under a cached id are dropped, which is why an id comes from the content.
        assert ask_engine(first, **_weights(out, second, precision)) == ids_of(first)
        assert ask_engine(second, **_weights(out, second, precision)) == ids_of(second)


def _weights(repository, name, precision):
    (version,) = repository.glob(f"{name}--*/1")
    weights = np.load(version / LORA_WEIGHTS_FILE)
    if precision == "bf16":
        tensor = InferInput("lora_weights", weights.shape, "BF16")
        weights = tensor.set_data_from_numpy(weights.view(ml_dtypes.bfloat16))
    return {"lora_weights": weights, "lora_config": np.load(version / LORA_CONFIG_FILE)}
