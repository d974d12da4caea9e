"""The bodies that clients send. A field that would have no effect is refused, never ignored."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from triton_lora.api.model import Json
from triton_lora.router.version.asking import LONGEST_STOP_WORD, MOST_STOP_WORDS

# Any limit makes pydantic refuse half of a surrogate pair, which JSON can spell and UTF-8 cannot.
Text = Annotated[str, Field(max_length=2**31)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _short(stop: str) -> str:
    if len(stop.encode()) > LONGEST_STOP_WORD:
        raise ValueError(f"it has more than {LONGEST_STOP_WORD} bytes")
    return stop


def _texts(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError(
            "give text, and not token ids. In LangChain, set check_embedding_ctx_length=False"
        )
    return _as_list(value)


Texts = Annotated[
    list[Text],
    Field(min_length=1),
    BeforeValidator(_texts, json_schema_input_type=str | list[str]),
]


class Body(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
    no_effect: ClassVar[Json] = {}
    """Fields that are not supported, each with the value that asks for what happens anyway."""

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None and v != cls.no_effect.get(k)}


class ModelRequest(Body):
    model: Text
    """The name of a LoraAdapter."""
    user: Text | None = None
    """As in OpenAI's API, it does not change the answer."""


class StreamOptions(Body):
    no_effect = {"include_obfuscation": False}

    include_usage: bool = False


class GenerationRequest(ModelRequest):
    no_effect = {"n": 1, "logit_bias": {}}

    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    """At 0, the likeliest token is always taken."""
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1), AfterValidator(_short)]],
        Field(max_length=MOST_STOP_WORDS),
        BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionRequest(GenerationRequest):
    no_effect = GenerationRequest.no_effect | {"echo": False, "best_of": 1, "suffix": ""}

    prompt: Texts
    max_tokens: Count | None = 16


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        is_text = isinstance(part, dict) and part.keys() == {"type", "text"}
        if not (is_text and part["type"] == "text" and isinstance(part["text"], str)):
            raise ValueError('only parts such as {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


class Message(Body):
    no_effect = {"tool_calls": [], "annotations": []}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text, BeforeValidator(_joined, json_schema_input_type=str | list[Json])]
    name: Text | None = None

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class ChatRequest(GenerationRequest):
    no_effect = GenerationRequest.no_effect | {
        "logprobs": False,
        "top_logprobs": 0,
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "store": False,
    }

    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    """The newer name of `max_tokens`. The default is all that the engine has room for."""


class EncodingRequest(ModelRequest):
    lora_scale: Annotated[float, Field(ge=-100, le=100)] | None = None
    """The adapter's strength, if it has `scalePerRequest`. The default is 1."""


class EmbeddingRequest(EncodingRequest):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    """It must be the model's own number."""


class ClassifyRequest(EncodingRequest):
    input: Texts


class RerankRequest(EncodingRequest):
    query: Text
    documents: Texts
    top_n: Count | None = None
    return_documents: bool = True
