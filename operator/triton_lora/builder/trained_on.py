"""Refuses an adapter whose config names another Hugging Face model than the base.

A model of the same shape takes the adapter without complaint, passes every probe, and answers
wrongly. A base and its instruction-tuned version are the usual pair.
"""

import re
from pathlib import Path

from triton_lora.api.addresses import parse_address
from triton_lora.api.recipe import MergeOptions
from triton_lora.errors import Refusal
from triton_lora.lora.adapter import read_adapter
from triton_lora.lora.base.checkpoint import holds_engine
from triton_lora.lora.formats.files import read_json

_REPOSITORY = re.compile(r"(?P<owner>\w[\w.-]{0,95})/\w[\w.-]{0,95}", re.ASCII)
_IN_CACHE = re.compile(r"models--(\w[\w.-]*?)--(\w[\w.-]*)[/\\]snapshots", re.ASCII)
# The only repositories that ever had no owner. Any other bare name is a folder.
_OWNERLESS = re.compile(
    r"(albert|bert|camembert|distilbert|distilroberta|roberta|t5|xlm|xlnet)-[\w.-]+"
    r"|(distil)?gpt2(-medium|-large|-xl)?|openai-gpt"
)
_FOLDER = re.compile(
    r"(\w+[-_])?(models?|checkpoints?|ckpts?|outputs?|weights|pretrained|cache)"
    r"|out|data|saves?|runs?|results?|exports?|merged|tmp|hf|llms?|base",
    re.IGNORECASE,
)
# Words for how a model is stored, and not for which model it is.
_PACKAGING = re.compile(
    r"hf|meta|sharded|safetensors|unsloth|mlx|bnb|nf4|gptq|awq|hqq|aqlm|gguf|exl\d|quantized"
    r"|dynamic|(nv|mx)?fp\d+|bf16|b?float\d+|int\d|\dbits?|q\d|w\d+a\d+|\d+g|g\d+|[\d.]+bpw"
)
_TIMEOUT_SECONDS = 10


def require_trained_on(
    adapter: Path, options: MergeOptions, base: str, folder: Path, endpoint: str | None = None
) -> None:
    """`base` is where the base came from, `endpoint` is its Hub, and `folder` has its config."""
    config = folder / "config.json"
    # A pipeline has no config, and an engine's repository is never the one of training.
    if not (base.startswith("hf://") and config.is_file()) or holds_engine(folder):
        return
    # Diffusion LoRAs are routinely used on other checkpoints.
    if read_json(config, "CorruptBase").get("model_type") in (None, "clip_text_model"):
        return
    repository = parse_address(base).root
    for part in read_adapter(adapter, options.skip_components or ()).parts:
        named = part.config and not part.component and part.config.base_model_name_or_path
        other = hub_repository(named) if named else None
        if other and not _is_same(other, repository, endpoint):
            raise Refusal(
                "WrongBase",
                f"The adapter was trained on {other}, as its config says, and the base is "
                f"{repository}. Use hf://{other} as the base. If the adapter is meant for this "
                "base too, set allowOtherBase: true (on the command line, --allow-other-base).",
            )


def hub_repository(name: str) -> str | None:
    """Returns the Hub repository that a name stands for, or None if it is a local folder."""
    if cached := _IN_CACHE.search(name[:1024]):
        return f"{cached[1]}/{cached[2]}"
    if match := _REPOSITORY.fullmatch(name):
        return None if _FOLDER.fullmatch(match["owner"]) else name
    return name if _OWNERLESS.fullmatch(name) else None


def model_name(repository: str) -> str:
    """Returns the part of a name that a repository shares with mirrors and quantised copies."""
    name = repository.rpartition("/")[2].lower()
    words = re.split(r"[-_]|(?<![0-9])\.|\.(?![0-9])", re.sub(r"([48])-bit", r"\1bit", name))
    kept = [word for word in words if not _PACKAGING.fullmatch(word)]
    # Dashes come and go, as in L-6 and L6. Only between two digits do they tell models apart.
    return re.sub(r"(?<![0-9])-|-(?![0-9])", "", "-".join(kept)) or name


def _is_same(first: str, second: str, endpoint: str | None) -> bool:
    if model_name(first) == model_name(second):
        return True
    return model_name(_renamed(first, endpoint)) == model_name(_renamed(second, endpoint))


def _renamed(repository: str, endpoint: str | None) -> str:
    """Asks the Hub for the present name of a repository, which may have been renamed."""
    from huggingface_hub import HfApi

    from triton_lora.sources.schemes.hub_limits import within_rate_limit

    hub = HfApi(endpoint, token=False)
    try:
        info = within_rate_limit(lambda: hub.model_info(repository, timeout=_TIMEOUT_SECONDS))
    except Exception:  # private, gone or out of reach: the name stands as it is
        return repository
    return str(info.id)
