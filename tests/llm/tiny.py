"""Tiny language models and PEFT adapters, written by the real libraries, and their greedy text.

Weights are random, and then trained for a moment on their own answers to PROMPTS. On those, the
likeliest token leads by so much that rounding to FP16 or BF16 changes no text.
"""

from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
ALL_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
PROMPTS = ("The old harbour", "A fox and a heron", "Every naïve café ☕")
TOKENS = 12
"""The length up to which the answers to PROMPTS have clear margins, and no end token."""
ENDING_PROMPT = "At last the lamp"
"""Its answer is three words and the end token."""
BEGIN_ID, END_ID = 0, 1

_WORDS = """the a and old every at last harbour fox heron lamp river stone cloud apple bridge candle
desert engine forest garden hill island jacket kettle ladder meadow needle ocean pepper quilt road
salt tower valley window yard zebra amber brave calm deep early faint green heavy idle jolly keen
loud mild narrow odd plain quick round slow tall warm young builds carries draws finds greets hides
keeps lifts mends opens paints reads sings turns wakes café naïve über 山""".split()  # noqa: SIM905
_MARGIN = 2.0
_MOST_STEPS = 150


class Answer(NamedTuple):
    text: str
    ids: list[int]
    """Without the end token."""
    log_probs: list[float]
    """Of each token that was chosen, the end token too."""
    margin: float
    """The least by which a chosen token's logit led the next."""


def write_base(folder: Path, family="llama", dtype=torch.float32, **config) -> Path:
    """The same for the same arguments. `config` goes to the family's config, and `...` omits."""
    torch.manual_seed(0)
    tokenizer = _new_tokenizer(adds_begin=not family.startswith("qwen"))
    sizes = {
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        # The smallest that TensorRT-LLM has attention kernels for.
        "head_dim": 32,
        "max_position_embeddings": 512,
        # With the default of 0.02, attention is so flat that a change to a query would not show.
        "initializer_range": 0.15,
        "tie_word_embeddings": False,
        "bos_token_id": BEGIN_ID,
        "eos_token_id": END_ID,
    }
    settings = {name: value for name, value in (sizes | config).items() if value is not ...}
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        # Biases and norms start as zeros and ones, where leaving one out would not show.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
        if not model.config.tie_word_embeddings:
            head = model.get_output_embeddings().weight
            louder = torch.zeros(len(head), 1)
            louder[[END_ID, *_word_ids(tokenizer)]] = 4
            head *= louder
    _sharpen(model, tokenizer, rate=2e-3)
    model.to(dtype).save_pretrained(folder)
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    return folder


def write_adapter(base: Path, folder: Path, seed=1, sharpen=True, **lora) -> Path:
    """`lora` goes to PEFT's LoraConfig. Without `sharpen` it is quicker, and margins are luck."""
    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": list(ALL_MODULES)}
    config = peft.LoraConfig(task_type="CAUSAL_LM", **defaults | lora)
    model = peft.get_peft_model(_load(base), config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter += (0.1 if "lora_" in name else 0.02) * torch.randn_like(parameter)
    if sharpen:
        _sharpen(model, _tokenizer(base), rate=1e-2)
    model.save_pretrained(folder)
    return folder


class Reference:
    """PEFT's unmerged model in FP32, or the base alone."""

    def __init__(self, base: Path, adapter: Path | None = None):
        self.tokenizer = _tokenizer(base)
        model = _load(base)
        ends = model.generation_config.eos_token_id
        self._ends = ends if isinstance(ends, list) else [ends]
        self._model = (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).eval()

    @torch.no_grad()
    def answer(self, prompt: str, max_tokens=TOKENS) -> Answer:
        given = self.tokenizer.encode(prompt).ids
        ids, log_probs, margins = [], [], []
        while len(ids) < max_tokens:
            logits = self._model(torch.tensor([given + ids])).logits[0, -1]
            (first, second), (token, _) = logits.topk(2)
            log_probs.append(logits.log_softmax(0)[token].item())
            margins.append((first - second).item())
            if token.item() in self._ends:
                break
            ids.append(token.item())
        return Answer(self.tokenizer.decode(ids), ids, log_probs, min(margins))


def greedy_text(base: Path, adapter: Path | None, prompt: str, max_tokens=TOKENS) -> str:
    return Reference(base, adapter).answer(prompt, max_tokens).text


def _load(base):
    return hf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)


def _tokenizer(base):
    return Tokenizer.from_file(str(base / "tokenizer.json"))


def _new_tokenizer(adds_begin):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([f" {word}" for word in _WORDS], trainer)
    # Tensor parallelism splits the vocabulary evenly.
    spare = -tokenizer.get_vocab_size() % 16
    tokenizer.add_special_tokens([f"<spare{number}>" for number in range(spare)])
    if adds_begin:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BEGIN_ID)]
        )
    return tokenizer


def _word_ids(tokenizer):
    return [tokenizer.encode(f" {word}", add_special_tokens=False).ids[0] for word in _WORDS]


def _sharpen(model, tokenizer, rate):
    """Trains the model on its own likeliest words, none of them twice, until each clearly leads."""
    prompts = [tokenizer.encode(prompt).ids for prompt in (*PROMPTS, ENDING_PROMPT)]
    starts = torch.tensor([len(prompt) for prompt in prompts])
    rows = torch.arange(len(prompts))
    ids = torch.zeros(len(prompts), int(starts.max()) + TOKENS, dtype=torch.long)
    for row, prompt in enumerate(prompts):
        ids[row, : len(prompt)] = torch.tensor(prompt)
    penalty = torch.full((len(prompts), model.config.vocab_size), -torch.inf)
    penalty[:, _word_ids(tokenizer)] = 0
    with torch.no_grad():
        for step in range(TOKENS):
            chosen = (model(ids).logits[rows, starts + step - 1] + penalty).argmax(-1)
            ids[rows, starts + step] = chosen
            penalty[rows, chosen] = -torch.inf
    ids[-1, starts[-1] + 3] = END_ID
    offsets = torch.arange(ids.shape[1]) - starts[:, None]
    answered = (offsets >= 0) & (offsets < torch.tensor([TOKENS] * len(PROMPTS) + [4])[:, None])
    wanted = ids[answered][:, None]

    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], rate)
    for _ in range(_MOST_STEPS):
        logits = model(ids).logits[answered.roll(-1, 1)]
        leads = logits.gather(1, wanted) - logits.scatter(1, wanted, -torch.inf)
        if leads.min() >= _MARGIN:
            break
        optimizer.zero_grad()
        (_MARGIN + 1 - leads).relu().square().sum().backward()
        optimizer.step()
