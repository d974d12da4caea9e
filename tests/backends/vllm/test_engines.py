"""`export` for each family, served by real vLLM in real Triton. Each engine takes half a minute."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.backends.vllm.families import FAMILIES, QUANTISATIONS, quantise, write_family
from tests.backends.vllm.test_build import build
from tests.llm import tiny
from tests.llm.server import EXPLICIT, triton_server
from triton_lora.api.recipe import EngineSettings
from triton_lora.backends.vllm.rules import RULES
from triton_lora.export.contents import Contents
from triton_lora.export.repository import export_repository
from triton_lora.verification.generations import LOG_PROB, decode_text, judge_generations

pytestmark = pytest.mark.release


@contextmanager
def serving(folder, base, adapters, mode="Runtime", flags=(), **settings):
    engine = RULES.engine_settings(EngineSettings(backend="vllm", **settings), bool(mode))
    named = {name: str(path) for name, path in adapters.items()}
    contents = Contents(str(base), named, engine, mode=mode)
    written = export_repository(contents, folder / "models", report=lambda _: None)
    with triton_server(folder / "models", flags, vllm=True) as server:
        yield server, next(iter(written.adapters.values())).engine


@pytest.mark.parametrize(
    ("family", "mode", "precision"),
    [
        *((each, "Runtime", "fp32") for each in FAMILIES if each != "mixtral"),
        # With adapters, vLLM runs experts only on a GPU.
        ("mixtral", None, "bf16"),
        ("llama", "Runtime", "bf16"),
        ("qwen3", "Runtime", None),
        ("gemma2", None, None),
    ],
)
def test_vllm_answers_as_peft_does_and_passes_the_probes(tmp_path, family, mode, precision):
    base, adapter = write_family(tmp_path, family)
    probes = build(base, adapter, tmp_path / "built", mode=mode, precision=precision).probes

    with serving(tmp_path, base, {"one": adapter}, mode, precision=precision) as (server, _):

        def answers(**more):
            prompts = (decode_text(each.inputs["text_input"]) for each in probes.requests)
            found = (server.generate("one", e, 1, return_log_probs=True, **more) for e in prompts)
            return [{LOG_PROB: np.float32([each[LOG_PROB]])} for each in found]

        for prompt in (*tiny.PROMPTS, tiny.ENDING_PROMPT):
            text = server.generate("one", prompt, tiny.TOKENS)["text_output"]
            assert text == tiny.greedy_text(base, adapter, prompt)
        assert judge_generations(probes, answers()).conclusive
        if mode:
            with pytest.raises(Exception, match="wrong answers"):
                judge_generations(probes, answers(base_only=True))


@pytest.mark.parametrize("method", QUANTISATIONS)
def test_a_runtime_adapter_works_on_a_quantised_base(tmp_path, method):
    plain = tiny.write_base(tmp_path / "base")
    base, adapter = (
        quantise(plain, tmp_path / "small", method),
        tiny.write_adapter(plain, tmp_path / "one"),
    )

    with serving(tmp_path, base, {"one": adapter}) as (server, _):
        for prompt in tiny.PROMPTS:
            text = server.generate("one", prompt, tiny.TOKENS)["text_output"]
            assert (
                text
                == tiny.greedy_text(plain, adapter, prompt)
                != tiny.greedy_text(plain, None, prompt)
            )


def test_no_adapter_and_no_request_harms_the_others(tmp_path):
    base, good = write_family(tmp_path, "llama")
    adapters = {"good": good, "bad": tiny.write_adapter(base, tmp_path / "bad", 2, sharpen=False)}
    prompt, expected = tiny.PROMPTS[0], tiny.greedy_text(base, good, tiny.PROMPTS[0])

    with serving(tmp_path, base, adapters, precision="fp32") as (server, engine):
        (weights,) = tmp_path.glob("models/bad--*/1/adapter/*.safetensors")
        weights.write_bytes(weights.read_bytes()[:500])
        with pytest.raises(RuntimeError):
            server.generate("bad", prompt, 4)
        one = {"input_ids": np.int32([5]), "max_tokens": np.int32([2])}
        for wrong in (
            {"input_ids": np.int32([10**6])},
            {"input_ids": np.int32([-1])},
            {"input_ids": np.int32([5] * 600)},
            {"max_tokens": np.int32([-1])},
            {"temperature": np.float32([np.nan])},
            {"top_p": np.float32([7])},
            {"revision": np.uint64([1])},
        ):
            with pytest.raises(InferenceServerException):
                list(server.stream(engine, one | wrong))
        for extreme in (
            {"repetition_penalty": 0.011},
            {"temperature": 1e-30},
            {"top_k": 2**31 - 1},
        ):
            assert server.generate("good", prompt, 4, seed=2**64 - 1, **extreme)["finish_reason"]
        drawn = [server.generate("good", "A", 20, temperature=2, seed=n) for n in (1, 1, 2)]
        assert drawn[0] == drawn[1] != drawn[2]

        def ask(is_bare):
            return server.generate("good", prompt, tiny.TOKENS, base_only=is_bare)["text_output"]

        with ThreadPoolExecutor(8) as threads:
            texts = list(threads.map(ask, [False, True] * 12))
        assert texts == [expected, tiny.greedy_text(base, None, prompt)] * 12


def test_a_family_without_adapters_in_vllm_fails_to_load_with_vllms_reason(tmp_path):
    base = tiny.write_base(tmp_path / "base", "gpt2", head_dim=..., num_key_value_heads=...)
    adapter = tiny.write_adapter(base, tmp_path / "one", sharpen=False, target_modules=["c_attn"])

    with (
        serving(tmp_path, base, {"one": adapter}, flags=EXPLICIT) as (server, engine),
        pytest.raises(InferenceServerException, match=r"vLLM does not start: .*support LoRA"),
    ):
        server.client.load_model(engine)
