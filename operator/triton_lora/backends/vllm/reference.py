"""The next token's logits as transformers computes them, for a decoder of any family.

The weights stay mapped from their files, and each is converted only while it is used. So a model
need not fit in memory.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils import parametrize

from triton_lora.api.recipe import Precision
from triton_lora.backends.vllm.architecture import empty_model
from triton_lora.backends.vllm.packing import Factors
from triton_lora.builder.llm.forward import Tokens
from triton_lora.errors import Refusal
from triton_lora.lora.formats.dtypes import DTYPE_NAMES, Floats


class _Conversion(torch.nn.Module):  # type: ignore[misc]
    dtype = torch.float32

    def forward(self, weight: Any) -> Any:
        return weight.to(self.dtype)


class Reference:
    def __init__(self, folder: Path) -> None:
        transformers.logging.disable_progress_bar()
        try:
            loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype="auto", trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:  # each family checks its weights in its own way
            raise _corrupt(f"{error!s:.300}") from error
        if missing := report["missing_keys"]:
            raise _corrupt(f"it lacks {min(missing)}")
        # Built again, since the first has its buffers rounded to the type of the files.
        self._model, self._conversion = empty_model(loaded.config), _Conversion()
        self._model.load_state_dict(loaded.state_dict(), assign=True)
        for module in list(self._model.modules()):
            for name, _ in list(module.named_parameters(recurse=False)):
                parametrize.register_parametrization(module, name, self._conversion, unsafe=True)

    def logits(
        self, prompts: Sequence[Tokens], precision: Precision, factors: Factors | None = None
    ) -> Floats:
        """Returns [prompts, vocabulary]. A prefix of another prompt is free."""
        self._conversion.dtype = getattr(torch, DTYPE_NAMES[precision])
        longest = [p for p in prompts if not any(e != p and e[: len(p)] == p for e in prompts)]
        width = max(map(len, longest))
        # No token sees a later one, so the padding needs no mask.
        ids = torch.tensor([each + each[-1:] * (width - len(each)) for each in longest])
        with torch.no_grad(), ExitStack() as hooks:
            for name, pair in (factors or {}).items():
                module = self._model.get_submodule(name)
                hooks.enter_context(module.register_forward_hook(partial(_add_update, *pair)))
            logits = self._model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        rows = [next(n for n, e in enumerate(longest) if e[: len(p)] == p) for p in prompts]
        found: Floats = logits[rows, [len(each) - 1 for each in prompts]].float().numpy()
        return found


def _add_update(down: Floats, up: Floats, module: Any, inputs: Any, output: Any) -> Any:
    first, second = (torch.tensor(each).to(output.dtype) for each in (down, up))
    return output + inputs[0] @ first.T @ second.T


def _corrupt(cause: str) -> Refusal:
    return Refusal(
        "CorruptBase",
        f"transformers cannot load the base: {cause}. Use the files of one save.",
    )
