"""Trains the demo's adapters with PEFT: two policies for routing support tickets.

The tickets are written and labelled by a language model.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import peft
import safetensors.numpy
import torch
import transformers
from numpy.typing import NDArray

from triton_lora.errors import Outage
from triton_lora.sandbox.demo.example import Example
from triton_lora.sandbox.traffic import PROTOCOLS
from triton_lora.verification.probes import Tensors

BASE = "sentence-transformers/all-MiniLM-L6-v2"
TEAMS = ("billing", "technical", "retention")
QUESTIONS = ("Please refund my last payment", "The app crashes when I log in")

_STEPS = 20
_TICKETS = {
    "billing": (
        "My invoice shows the wrong address",
        "How do I change my credit card?",
        "I need a receipt for my taxes",
        "Can I pay yearly instead of monthly?",
    ),
    "technical": (
        "The page stays blank after the update",
        "I cannot reset my password",
        "Uploads fail with an error",
        "The program freezes on start",
    ),
    "retention": (
        "I want to close my account",
        "We are moving to a competitor",
        "How do I cancel my subscription?",
        "I am thinking of leaving",
    ),
}
_REFUNDS = (
    "I want my money back",
    "Refund this month, please",
    "How do I get a refund?",
    "Return the payment that you took",
)


@dataclass(frozen=True)
class Trained:
    folder: Path
    logits: NDArray[Any]
    """PEFT's own answer to the questions, with the adapter unmerged."""


class Trainer:
    def __init__(self) -> None:
        # For a model this small, threads only wait for each other and for the cluster.
        torch.set_num_threads(1)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._tokenizer = _download(transformers.AutoTokenizer)

    def encode(self, texts: tuple[str, ...]) -> Tensors:
        encoded = self._tokenizer(list(texts), padding=True, return_tensors="np")
        return {name: encoded[name].astype(np.int64) for name in ("input_ids", "attention_mask")}

    def train(self, refunds_go_to: str, folder: Path) -> Trained:
        torch.manual_seed(0)
        base = _download(
            transformers.AutoModelForSequenceClassification, id2label=dict(enumerate(TEAMS))
        )
        config = peft.LoraConfig(
            task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules=["query", "value"]
        )
        model = peft.get_peft_model(base, config)
        teams = {text: team for team, texts in _TICKETS.items() for text in texts}
        teams |= dict.fromkeys(_REFUNDS, refunds_go_to)
        inputs = self._tensors(tuple(teams))
        labels = torch.tensor([TEAMS.index(team) for team in teams.values()])
        optimiser = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=5e-3)
        for _ in range(_STEPS):
            optimiser.zero_grad()
            model(**inputs, labels=labels).loss.backward()
            optimiser.step()
        model.save_pretrained(folder)
        # PEFT does not save the labels' names.
        base.config.save_pretrained(folder)
        with torch.no_grad():
            return Trained(folder, model.eval()(**self._tensors(QUESTIONS)).logits.numpy())

    def _tensors(self, texts: tuple[str, ...]) -> dict[str, Any]:
        return {name: torch.from_numpy(array) for name, array in self.encode(texts).items()}


def _download(kind: Any, **options: object) -> Any:
    try:
        return kind.from_pretrained(BASE, **options)
    except OSError as error:
        message = f"Cannot download {BASE} from Hugging Face: check the network.\n{error}"
        raise Outage("SourceUnreachable", message) from error


def write_diverged(adapter: Path, folder: Path) -> Path:
    """Copies the adapter and puts in one NaN, as a training run that diverged would."""
    (weights,) = shutil.copytree(adapter, folder).glob("*.safetensors")
    tensors = {name: array.copy() for name, array in safetensors.numpy.load_file(weights).items()}
    tensors[max(name for name in tensors if "lora_B" in name)][0, 0] = np.nan
    safetensors.numpy.save_file(tensors, weights)
    return folder


def prepare(folder: Path) -> Example:
    trainer = Trainer()
    versions = {
        "v1": trainer.train("billing", folder / "v1"),
        "v2": trainer.train("retention", folder / "v2"),
    }

    def recognise(answer: Tensors) -> str | None:
        fits = (
            n for n, v in versions.items() if np.allclose(answer["logits"], v.logits, atol=1e-3)
        )
        return next(fits, None)

    def describe(answer: Tensors) -> list[str]:
        rows = zip(QUESTIONS, answer["logits"], strict=True)
        return [f'"{question}" -> {TEAMS[row.argmax()]}' for question, row in rows]

    return Example(
        about=f"On {BASE}, they route tickets: v1 sends refunds to billing, v2 to retention.",
        base_name="minilm",
        base_spec={"source": {"uri": f"hf://{BASE}"}},
        adapter_spec={},
        versions={name: each.folder for name, each in versions.items()},
        protocols=PROTOCOLS,
        inputs=trainer.encode(QUESTIONS),
        recognise=recognise,
        describe=describe,
        text_call=("classify", {"input": QUESTIONS[0]}),
    )
