"""Two runtime adapters for a small language model, each with its own reply to a customer."""

from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from triton_lora.api.recipe import Backend
from triton_lora.errors import Outage
from triton_lora.sandbox.demo.example import Example
from triton_lora.sandbox.text_clients import TEXT_PROTOCOLS, text_request

_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "Customer: I want my money back.\nAgent:"
_REPLIES = {"v1": " Billing will refund you.", "v2": " Stay, and save half!"}
_MOST_STEPS = 60
# At this loss the model is so sure of each token that no rounding changes the text.
_LOW_LOSS = 0.02
_TOKENS = 8


def prepare(folder: Path, backend: Backend) -> Example:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(_BASE)
        base = transformers.AutoModelForCausalLM.from_pretrained(_BASE, dtype=torch.float32)
    except OSError as error:
        raise Outage("DemoFailed", f"Cannot download {_BASE}: {error}") from error
    texts = {}
    for name, reply in _REPLIES.items():
        torch.manual_seed(0)
        # On the last layers only, which spares most of the backward pass.
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=8,
            lora_alpha=32,
            target_modules=["q_proj", "v_proj", "up_proj", "down_proj"],
            layers_to_transform=list(range(base.config.num_hidden_layers))[-6:],
        )
        model = peft.get_peft_model(base, config)
        texts[_train(model, tokenizer, reply)] = name
        model.save_pretrained(folder / name)
        base = model.unload()
    return Example(
        about=f"On {_BASE}, they answer a customer. One engine serves both, with no rebuild.",
        base_name="smollm",
        base_spec={
            "source": {"uri": f"hf://{_BASE}"},
            "engine": {"backend": backend, "maxSequenceLength": 256, "lora": {"maxRank": 8}},
        },
        adapter_spec={"mode": "Runtime"},
        versions={name: folder / name for name in _REPLIES},
        protocols=TEXT_PROTOCOLS,
        inputs=text_request(_PROMPT, _TOKENS),
        recognise=lambda answer: texts.get(answer["text_output"].item()),
        describe=lambda answer: [f"{_PROMPT!r} -> {answer['text_output'].item()!r}"],
        text_call=("completions", {"prompt": _PROMPT, "max_tokens": _TOKENS, "temperature": 0}),
    )


def _train(model: Any, tokenizer: Any, reply: str) -> str:
    """Trains the model to give the reply. Returns PEFT's own greedy text."""
    prompt = tokenizer(_PROMPT, return_tensors="pt")
    start = prompt.input_ids.shape[1]
    ids = torch.tensor([[*tokenizer.encode(_PROMPT + reply), tokenizer.eos_token_id]])
    labels = torch.where(torch.arange(ids.shape[1]) < start, -100, ids)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-3)
    for _ in range(_MOST_STEPS):
        if (loss := model(ids, labels=labels).loss) < _LOW_LOSS:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    answer = model.eval().generate(**prompt, max_new_tokens=_TOKENS, do_sample=False)
    return str(tokenizer.decode(answer[0, start:], skip_special_tokens=True))
