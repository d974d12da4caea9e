"""What users have applied, kept apart from the operator's own account of it."""

from dataclasses import dataclass

from tests.simulation.stand_ins.builder import BAD_SOURCES, right_answer


@dataclass(frozen=True)
class DesiredBase:
    source: int = 1
    instances: int = 1
    is_llm: bool = False

    def spec(self):
        return {
            "pool": "triton",
            "source": {"uri": f"hf://bases/{self.source}"},
            "engine": {"backend": "tensorrt-llm" if self.is_llm else "onnxruntime"},
            "serving": {"instances": self.instances},
            "memory": "1Gi",
            "rollout": {"rollbackWindow": "20s", "drainQuietPeriod": "4s"},
        }


@dataclass(frozen=True)
class DesiredAdapter:
    source: int | str = 1
    scale: int = 1
    replicas: int | None = None
    has_canary: bool = False
    pause: str = "8s"
    is_runtime: bool = False

    @property
    def is_valid(self):
        return self.source not in BAD_SOURCES

    def answer(self, base):
        return right_answer(base.source, self.source, self.scale) if self.is_valid else None

    def spec(self):
        spec = {"baseModel": "base", "source": {"uri": f"hf://acme/{self.source}"}}
        spec["scale"] = self.scale
        if self.replicas:
            spec["replicas"] = self.replicas
        if self.has_canary:
            spec["rollout"] = {"steps": [{"replicas": 1}, {"pause": {"duration": self.pause}}]}
        if self.is_runtime:
            spec["mode"] = "Runtime"
        return spec
