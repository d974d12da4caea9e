"""Public models from the Hub, and PEFT adapters for them with a clear effect."""

import peft
import torch
import transformers as hf

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_KINDS = {
    CHAT: (hf.AutoModelForCausalLM, "CAUSAL_LM"),
    EMBEDDER: (hf.AutoModel, "FEATURE_EXTRACTION"),
    RERANKER: (hf.AutoModelForSequenceClassification, "SEQ_CLS"),
}


def load(name, adapter=None):
    model = _KINDS[name][0].from_pretrained(name, dtype=torch.float32)
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def write_adapter(name, folder, seed, size=0.02, **lora):
    torch.manual_seed(seed)
    config = peft.LoraConfig(task_type=_KINDS[name][1], r=8, lora_alpha=16, **lora)
    model = peft.get_peft_model(load(name), config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "lora_B" in key:
                parameter += size * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder
