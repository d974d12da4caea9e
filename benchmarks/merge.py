"""Whole-process cost of `triton-lora merge`, beside PEFT's merge and save and beside `cp`.

    python -m benchmarks.merge [--rounds 3] [bert] [smol] [unet] [smol-x10]

The three commands take turns on a warm page cache, and each ratio is the median over rounds of
that round's ratio. Adapters have rank 16 on the attention projections. `smol-x10` has SmolLM2's
architecture with ten times the weights, and shows whether memory is flat.
"""

import argparse
import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import triton_lora

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Subject(NamedTuple):
    library: str
    model_class: str
    targets: list[str]
    repository: str | None = None


SUBJECTS = {
    "bert": Subject(
        "transformers", "BertModel", ["query", "value"], "google-bert/bert-base-uncased"
    ),
    "smol": Subject("transformers", "LlamaForCausalLM", ["q_proj", "v_proj"], SMOL),
    "unet": Subject("diffusers", "UNet2DConditionModel", ["to_q", "to_k", "to_v", "to_out.0"]),
    "smol-x10": Subject("transformers", "LlamaForCausalLM", ["q_proj", "v_proj"]),
}

BY_HAND = """
import sys
from peft import PeftModel
from {library} import {model_class} as Model
base, adapter, out = sys.argv[1:]
adapted = PeftModel.from_pretrained(Model.from_pretrained(base), adapter)
adapted.merge_and_unload().save_pretrained(out)
"""


class Cost(NamedTuple):
    cpu_seconds: float
    peak_mib: float


def prepare(name: str, folder: Path) -> None:
    import diffusers
    import huggingface_hub
    import peft
    import transformers

    subject, base = SUBJECTS[name], folder / "base"
    if subject.repository:
        base.mkdir()
        for file in ("config.json", "model.safetensors"):
            (base / file).symlink_to(huggingface_hub.hf_hub_download(subject.repository, file))
        model = getattr(transformers, subject.model_class).from_pretrained(base)
    elif name == "unet":
        model = diffusers.UNet2DConditionModel(
            block_out_channels=(96, 192, 320, 320), cross_attention_dim=768
        )
        model.save_pretrained(base)
    else:
        config = transformers.AutoConfig.from_pretrained(
            SMOL,
            hidden_size=1728,
            intermediate_size=6144,
            num_attention_heads=27,
            num_key_value_heads=9,
            num_hidden_layers=32,
        )
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16")
        model.save_pretrained(base)
    lora = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules=subject.targets, init_lora_weights=False
    )
    peft.get_peft_model(model, lora).save_pretrained(folder / "adapter")


def measure(command: list[str | Path], out: Path) -> Cost:
    # One thread for everyone: threads that wait for work would count against PEFT.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, out], env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read()}")
    shutil.rmtree(out)
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def compare(name: str, folder: Path, rounds: int) -> str:
    base, adapter = folder / "base", folder / "adapter"
    program = Path(sys.executable).with_name("triton-lora")
    commands = [
        [program, "merge", "--base", base, "--adapter", adapter, "--out"],
        [sys.executable, "-c", BY_HAND.format(**SUBJECTS[name]._asdict()), base, adapter],
        ["cp", "--recursive", "--dereference", "--reflink=never", base],
    ]
    costs = [[measure(command, folder / "out") for command in commands] for _ in range(rounds)]
    seconds = [[cost.cpu_seconds for cost in each] for each in costs]
    cells = [
        name,
        f"{sum(file.stat().st_size for file in base.iterdir()) / 2**20:.0f}",
        *(f"{statistics.median(column):.2f}" for column in zip(*seconds, strict=True)),
        f"{statistics.median(peft / ours for ours, peft, _ in seconds):.1f}x",
        f"{statistics.median(ours / copy for ours, _, copy in seconds):.1f}x",
        *(f"{max(each[column].peak_mib for each in costs):.0f}" for column in (0, 1)),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("subjects", nargs="*", help=f"of {', '.join(SUBJECTS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.subjects) - set(SUBJECTS):
        parser.error(f"no such subject: {', '.join(unknown)}")
    # pip compiles PEFT when it installs it. An editable install may have no bytecode.
    compileall.compile_dir(Path(triton_lora.__file__).parent, quiet=1)
    print(
        "| Base | MiB | merge CPU s | PEFT CPU s | cp CPU s | PEFT / merge | merge / cp "
        "| merge peak MiB | PEFT peak MiB |\n" + "|---" * 9 + "|"
    )
    for name in arguments.subjects or SUBJECTS:
        with tempfile.TemporaryDirectory() as folder:
            # A child's peak memory starts from its parent's, so torch stays out of this process.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(prepare, name, Path(folder)).result()
            print(compare(name, Path(folder), arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
