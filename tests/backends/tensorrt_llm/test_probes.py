"""Probes against what torch answers in half precision, and the checkpoint that an engine is of."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders

from tests.llm.builds import build_merged, build_packed
from tests.llm.tiny import Reference
from tests.sources.samples import fails
from triton_lora.verification.generations import LOG_PROB, TEXT, decode_text, judge_generations

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def prompts_of(probes):
    return [decode_text(probe.inputs["text_input"]) for probe in probes.requests]


@torch.no_grad()
def answers(base, adapter, probes, dtype, strength):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.PeftModel.from_pretrained(model, adapter).to(dtype)
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.Linear):
            module.scale_layer(strength)
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    ids = (torch.tensor([tokenizer.encode(prompt).ids]) for prompt in prompts_of(probes))
    logits = (model(input_ids=each).logits[0, -1:].float() for each in ids)
    return [{LOG_PROB: each.log_softmax(-1).amax(-1).numpy()} for each in logits]


def for_llmapi(base, adapter, out, precision="fp16"):
    return build_merged(base, adapter, out, precision=precision, llmapi=True)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("precision", DTYPES)
def test_half_precision_passes_and_a_missing_or_weak_adapter_fails(llm, tmp_path, precision):
    probes = build_packed(llm[0], llm[1], tmp_path, precision=precision).probes

    assert judge_generations(probes, answers(*llm, probes, DTYPES[precision], 1)).conclusive
    for strength in (0, 0.5):
        with fails("WrongAnswers"):
            judge_generations(probes, answers(*llm, probes, DTYPES[precision], strength))


def test_no_probe_is_answered_by_an_end_token(llm, tmp_path):
    base = shutil.copytree(llm[0], tmp_path / "base")
    first = build_packed(base, llm[1], tmp_path / "a", precision="fp16").probes
    prompt = prompts_of(first)[0]
    edit(base / "generation_config.json", eos_token_id=Reference(*llm).answer(prompt, 1).ids)

    second = build_packed(base, llm[1], tmp_path / "b", precision="fp16").probes

    assert prompt not in prompts_of(second)
    assert len(second.requests) == 32


def test_text_probes_hold_pefts_token_unless_its_text_depends_on_the_prompt(llm, tmp_path):
    probes, reference = for_llmapi(*llm, tmp_path / "a", "bf16").probes, Reference(*llm)
    expected = [decode_text(probe.expected[TEXT]) for probe in probes.requests]
    assert expected == [reference.answer(prompt, 1).text for prompt in prompts_of(probes)]
    assert any(text.startswith(" ") for text in expected)
    with fails("WrongAnswers"):
        judge_generations(probes, [probe.base for probe in probes.requests])

    # As SentencePiece's decoders do, this one drops the space at the start of a text.
    base, tokenizer = shutil.copytree(llm[0], tmp_path / "base"), reference.tokenizer
    tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
    tokenizer.save(str(base / "tokenizer.json"))
    left = for_llmapi(base, llm[1], tmp_path / "b", "bf16").probes
    texts = [decode_text(probe.expected[TEXT]) for probe in left.requests if probe.expected]
    assert texts == [text for text in expected if not text.startswith(" ")]


def test_the_merged_checkpoint_has_the_engines_type_and_names_no_code(llm, tmp_path):
    base, adapter = (shutil.copytree(each, tmp_path / each.name) for each in llm)
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(base, dtype=torch.bfloat16).save_pretrained(base)
    merged = peft.PeftModel.from_pretrained(load(base, dtype=torch.float32), adapter)
    (base / "modeling.py").touch()
    for name in ("config.json", "tokenizer_config.json"):
        edit(base / name, auto_map={"AutoConfig": "modeling.Config"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(base / name, adapter)
    edit(adapter / "tokenizer_config.json", eos_token="<s>")

    built = for_llmapi(base, adapter, tmp_path / "out")

    assert "checkpoint/modeling.py" not in built.files
    folder = built.files["checkpoint/config.json"].parent
    assert not any("auto_map" in path.read_text() for path in folder.glob("*.json"))
    assert built.llm.end_ids == [1, 0]
    written = load(folder).state_dict()
    for name, tensor in merged.merge_and_unload().state_dict().items():
        assert written[name].dtype == torch.float16
        np.testing.assert_allclose(written[name].float(), tensor, rtol=2**-11, atol=1e-6)


def test_packing_and_probing_load_no_torch(llm, tmp_path):
    script = """
import sys
from pathlib import Path
sys.modules.update(dict.fromkeys(["torch", "transformers", "onnx", "onnxruntime"]))
import triton_lora.builder.jobs.run
from tests.llm.builds import build_packed
print(len(build_packed(*map(Path, sys.argv[1:]), precision="bf16").probes.requests))
"""
    command, root = [sys.executable, "-c", script, *llm, tmp_path], Path(__file__).parents[3]
    assert subprocess.check_output(command, cwd=root) == b"32\n"
