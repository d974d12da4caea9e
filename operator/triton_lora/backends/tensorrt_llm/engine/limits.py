"""Works out an engine's limits from its settings, and the facts that serving it needs."""

from triton_lora.api.recipe import ALL_MODULES, EngineSettings, LoraSupport, Precision
from triton_lora.backends.tensorrt_llm.engine.prebuilt import Engine
from triton_lora.backends.tensorrt_llm.engine.toolchain import EnginePlan
from triton_lora.backends.tensorrt_llm.packing.pack import MODULES, RuntimeLimits, engine_modules
from triton_lora.builder.llm.decoder import Decoder
from triton_lora.builder.llm.forward import read_architecture
from triton_lora.builder.llm.limits import (
    LONGEST_DEFAULT,
    TOKENS_PER_STEP,
    invalid_settings,
    require_room_for_probes,
)
from triton_lora.builder.llm.precision import llm_precision
from triton_lora.builder.llm.probing import PROBE_TOKENS
from triton_lora.errors import Refusal
from triton_lora.identity.manifests import EngineFacts
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.formats.dtypes import STORAGE, STORED_AS

_LORA_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def plan_engine(base: BaseIndex, settings: EngineSettings, *, with_lora: bool) -> EnginePlan:
    decoder, rope = read_architecture(base)
    # An engine attends to all that came before, which beyond the window is another model.
    reach = min(rope.reach(decoder), decoder.window or rope.reach(decoder))
    length = settings.max_sequence_length or min(reach, LONGEST_DEFAULT)
    if length > reach:
        limit = "a sliding window of" if reach == decoder.window else "positions for only"
        raise Refusal(
            "SequenceTooLong",
            f"maxSequenceLength is {length}, but the base has {limit} {reach} tokens. "
            "Lower it, or leave it out.",
        )
    require_room_for_probes(length)
    step = settings.max_num_tokens or max(TOKENS_PER_STEP, length)
    if step < (least := max(settings.max_batch_size, PROBE_TOKENS)):
        raise invalid_settings(
            f"maxNumTokens is {step}, and a step must hold a probe's prompt, and a token for each "
            f"of maxBatchSize requests. Raise it to {least}, or leave it out"
        )
    gpus = settings.tensor_parallelism or 1
    _require_divisible(decoder, gpus)
    lora = lora_limits(settings) if with_lora else RuntimeLimits()
    return EnginePlan(
        precision=llm_precision(base, settings.stated_precision),
        tensor_parallelism=gpus,
        max_batch_size=settings.max_batch_size,
        max_sequence_length=length,
        max_num_tokens=step,
        max_lora_rank=lora.max_rank,
        lora_modules=lora.modules or (),
    )


def lora_limits(settings: EngineSettings) -> RuntimeLimits:
    lora = settings.lora or LoraSupport()
    names = lora.target_modules or [ALL_MODULES]
    if unknown := set(names) - {ALL_MODULES, *_LORA_MODULES}:
        raise invalid_settings(
            f"lora.targetModules has {min(unknown)}. Choose from {', '.join(_LORA_MODULES)}"
        )
    modules = engine_modules(_LORA_MODULES if ALL_MODULES in names else names)
    return RuntimeLimits(lora.max_rank, modules, settings.tensor_parallelism or 1)


def engine_facts(engine: Engine, end_ids: list[int]) -> EngineFacts:
    decoder, lora, size = engine.decoder, engine.lora, _bytes_of(engine.precision)
    is_cache_quantised = engine.pretrained_config.quantization.kv_cache_quant_algo is not None
    return EngineFacts(
        precision=engine.precision,
        tensor_parallelism=engine.tensor_parallelism,
        max_batch_size=engine.build_config.max_batch_size,
        max_input_length=engine.max_input_length,
        max_sequence_length=engine.build_config.max_seq_len,
        end_ids=end_ids,
        kv_bytes_per_token=_kv_values(decoder, engine.tensor_parallelism)
        * (1 if is_cache_quantised else size),
        max_lora_rank=lora.max_rank if lora else None,
        largest_lora_bytes=_lora_values(decoder, lora) * size if lora else None,
    )


def llmapi_facts(plan: EnginePlan, decoder: Decoder, end_ids: list[int]) -> EngineFacts:
    """Returns the limits that llmapi is started with, since it has no engine to read."""
    return EngineFacts(
        precision=plan.precision,
        tensor_parallelism=plan.tensor_parallelism,
        max_batch_size=plan.max_batch_size,
        max_input_length=longest_prompt(plan),
        max_sequence_length=plan.max_sequence_length,
        end_ids=end_ids,
        kv_bytes_per_token=_kv_values(decoder, plan.tensor_parallelism) * _bytes_of(plan.precision),
        llmapi=True,
        max_num_tokens=plan.max_num_tokens,
    )


def longest_prompt(plan: EnginePlan) -> int:
    return min(plan.max_num_tokens, plan.max_sequence_length - 1)


def _require_divisible(decoder: Decoder, gpus: int) -> None:
    def splits(count: int) -> bool:
        # With more GPUs than key-value heads, each head is repeated on several.
        kv_heads_fit = decoder.kv_heads % count == 0 or count % decoder.kv_heads == 0
        sizes = (decoder.num_attention_heads, decoder.hidden_size, decoder.intermediate_size)
        return kv_heads_fit and all(size % count == 0 for size in sizes)

    if not splits(gpus):
        possible = ", ".join(str(count) for count in range(1, 17) if splits(count))
        raise invalid_settings(
            f"tensorParallelism is {gpus}, which does not divide the base's "
            f"{decoder.num_attention_heads} attention heads, {decoder.kv_heads} key-value heads "
            f"and {decoder.intermediate_size} inner values. Use one of: {possible}"
        )


def _kv_values(decoder: Decoder, gpus: int) -> int:
    return 2 * decoder.num_hidden_layers * max(decoder.kv_heads, gpus) * decoder.head_size


def _lora_values(decoder: Decoder, lora: RuntimeLimits) -> int:
    shapes = {path.partition(".")[2]: shape for path, shape in decoder.projections().items()}
    fused = sum(shapes[f"{side}_proj"][0] for side in "qkv")
    shapes["qkv_proj"] = (fused, decoder.hidden_size)
    enabled = (module for module, (_, name) in MODULES.items() if name in (lora.modules or ()))
    per_rank = sum(sum(shapes[module]) for module in enabled)
    return decoder.num_hidden_layers * (lora.max_rank or 0) * per_rank


def _bytes_of(precision: Precision) -> int:
    return STORAGE[STORED_AS[precision]].itemsize
