"""Writes the 4-bit bases of test_four_bit.py, so that the tests need no bitsandbytes.

pip install bitsandbytes && python -m tests.lora.precision.generate_four_bit
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.lora.models import tiny

FOLDER = Path(__file__).with_name("four_bit")
KINDS = {"nf4-double": ("nf4", True, torch.bfloat16), "fp4": ("fp4", False, torch.float32)}


def main():
    FOLDER.mkdir(exist_ok=True)
    for name, (levels, is_double, dtype) in KINDS.items():
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=levels, bnb_4bit_use_double_quant=is_double
        )
        with TemporaryDirectory() as folder:
            # An odd width, so that rows start in the middle of a byte and of a block.
            original = tiny("LlamaForCausalLM", num_hidden_layers=1, intermediate_size=21)
            original.save_pretrained(folder)
            model = type(original).from_pretrained(folder, quantization_config=config, dtype=dtype)
            model.save_pretrained(folder)
            tensors = load_file(Path(folder, "model.safetensors"))
            settings = json.loads(Path(folder, "config.json").read_text())
        tensors |= {f"dequantised.{key}": plain(each) for key, each in model.named_parameters()}
        save_file(tensors, FOLDER / f"{name}.safetensors", {"config": json.dumps(settings)})


def plain(weight):
    from bitsandbytes.functional import dequantize_4bit

    if not hasattr(weight, "quant_state"):
        return weight.detach().clone()
    # As one column: its AVX-512 kernel is wrong for rows that are narrower than a block.
    shape = weight.quant_state.shape
    weight.quant_state.shape = torch.Size([shape.numel(), 1])
    return dequantize_4bit(weight.data, weight.quant_state).reshape(shape)


if __name__ == "__main__":
    main()
