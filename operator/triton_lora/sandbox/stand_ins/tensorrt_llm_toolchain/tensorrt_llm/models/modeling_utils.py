"""STAND-IN for TensorRT-LLM's module of this name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantConfig:
    quant_algo: None = None
    kv_cache_quant_algo: None = None
