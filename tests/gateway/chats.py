"""A tiny chat model and its adapters on a sandbox, with what transformers and PEFT answer."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers as hf

from tests.llm import tiny

MESSAGES = [{"role": "user", "content": tiny.PROMPTS[2]}]
# Both give one of the prompts on which the tiny models are sure of their answers.
TEMPLATE = "{{ bos_token }}{% for each in messages %}{{ each.content }}{% endfor %}"
OTHER_TEMPLATE = "{{ bos_token }}{% if add_generation_prompt %}" + tiny.PROMPTS[0] + "{% endif %}"


@dataclass(frozen=True)
class Version:
    uri: str
    folder: Path | None
    text: str
    prompt_tokens: int


class Chats:
    def __init__(self, cluster, name, **spec):
        self.cluster, self.name, self._seeds = cluster, name, itertools.count(1)
        self.base = tiny.write_base(cluster.folder / name / "base")
        (self.base / "chat_template.jinja").write_text(TEMPLATE)
        source = {"uri": cluster.upload(self.base, f"{name}/base")}
        cluster.kubectl.apply(cluster.base(name, source=source, **spec))

    def train(self, template=None, is_sound=True, **lora):
        seed = next(self._seeds)
        folder = tiny.write_adapter(self.base, self.base.with_name(str(seed)), seed, **lora)
        if template:
            tokenizer = hf.AutoTokenizer.from_pretrained(self.base)
            tokenizer.chat_template = template
            tokenizer.save_pretrained(folder)
        uri = self.cluster.upload(folder, f"{self.name}/{seed}")
        answer = greedy_chat(self.base, folder, MESSAGES, tiny.TOKENS) if is_sound else ("", 0)
        return Version(uri, folder, *answer)

    def apply(self, name, version, **spec):
        spec = {"mode": "Runtime"} | spec
        self.cluster.kubectl.apply(self.cluster.adapter(name, version.uri, self.name, **spec))

    def serve(self, name, version, **spec):
        spec = {"mode": "Runtime"} | spec
        return self.cluster.serve(name, version.uri, base=self.name, **spec)["status"]["serving"]


def greedy_chat(base, adapter, messages, tokens):
    """Returns the answer of transformers and PEFT in fp32, and the prompt's number of tokens."""
    has_own = adapter and (adapter / "tokenizer.json").exists()
    tokenizer = hf.AutoTokenizer.from_pretrained(adapter if has_own else base)
    model = hf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    start = prompt["input_ids"].shape[1]
    ids = model.eval().generate(**prompt, max_new_tokens=tokens, do_sample=False)[0, start:]
    return tokenizer.decode(ids, skip_special_tokens=True), start


def chat(client, model, stream=False, messages=MESSAGES, max_tokens=tiny.TOKENS, **more):
    """Returns the revision and the text."""
    answer = client.chat.completions.create(
        model=model, messages=messages, max_tokens=max_tokens, temperature=0, stream=stream, **more
    )
    if not stream:
        return answer.revision, answer.choices[0].message.content
    chunks = list(answer)
    (revision,) = {each.revision for each in chunks}
    assert chunks[-1].choices[0].finish_reason
    return revision, "".join(each.choices[0].delta.content for each in chunks)
