"""Sets what `merge` prints about rounding beside what the written weights keep of the effect.

    python -m benchmarks.merge_survival [--model HuggingFaceTB/SmolLM2-135M-Instruct]

A rank-8 LoRA on all linear layers is trained with AdamW, and merged after some numbers of steps.
The effect is the change in the logits, centred for each token, on texts that were not trained on.
All models run in fp32, so that only the rounding of the weights counts.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import peft
import torch
import transformers

from benchmarks.merge import SMOL
from triton_lora.api.recipe import MergeOptions
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import open_checkpoint
from triton_lora.lora.formats.dtypes import STORED_AS
from triton_lora.lora.plan import plan_merge
from triton_lora.lora.writing import MergedWeights
from triton_lora.sources import local_copy

# The steps after which to merge, by learning rate.
RUNS = {1e-5: (1, 3, 10, 30), 2e-4: (1, 3, 10, 30)}
THINGS = ("parcel", "refund", "invoice", "order", "card", "ticket", "letter", "laptop", "key")
DAYS = ("Monday", "Tuesday", "Friday", "Sunday")
TEXTS = [
    f"Customer: Where is my {thing}?\nAgent: Ahoy! Your {thing} sets sail on {day}, matey."
    for thing in THINGS
    for day in DAYS
]
TRAINING, HELD_OUT = TEXTS[:-8], TEXTS[-8::2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    address = f"hf://{parser.parse_args().model}"
    transformers.logging.disable_progress_bar()
    print("| Rate | Steps | Type | Printed: kept | error | Logits: kept | error | Result |")
    with local_copy(address, kind="base") as base, tempfile.TemporaryDirectory() as scratch:
        for rate, stops in RUNS.items():
            for row in measure(base.path, Path(scratch), rate, stops):
                print(f"| {rate:g} | {' | '.join(row)} |", flush=True)


def measure(base, scratch, rate, stops):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    held_out = tokenizer(HELD_OUT, padding=True, return_tensors="pt")
    before = logits(model := load(base), held_out)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(model, config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    for step in range(1, max(stops) + 1):
        texts = [TRAINING[i] for i in torch.randperm(len(TRAINING))[:4]]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        optimizer.zero_grad()
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        if step not in stops:
            continue
        model.save_pretrained(scratch / "adapter")
        effect = logits(model, held_out) - before
        for precision in ("bf16", "fp16"):
            survival = write(base, scratch, precision)
            left = logits(load(scratch), held_out) - before
            kept, error = left @ effect / (effect @ effect), (left - effect).norm() / effect.norm()
            shares = (f"{share:.0%}" for share in (survival.kept, survival.error, kept, error))
            yield str(step), precision, *shares, verdict(survival)


def write(base, scratch, precision):
    """As `merge` does, but it also keeps what that would refuse."""
    checkpoint = open_checkpoint(base)
    plan = plan_merge(scratch / "adapter", checkpoint.index, MergeOptions())
    weights = MergedWeights(checkpoint, plan, STORED_AS[precision])
    weights.write(scratch, lambda count: None)
    shutil.copyfile(base / "config.json", scratch / "config.json")
    return weights.survival


def verdict(survival):
    try:
        survival.require_enough()
    except Refusal:
        return "refused"
    return "merged"


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def logits(model, batch):
    values = model(**batch).logits[batch.attention_mask == 1].double()
    return (values - values.mean(-1, keepdim=True)).ravel()


if __name__ == "__main__":
    main()
