"""The bodies that clients get: OpenAI's, and for reranking and classification vLLM's."""

import secrets
import time
from typing import Literal

from pydantic import BaseModel, Field
from starlette.responses import Response

REVISION_HEADER = "Triton-Lora-Revision"


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int = 0
    total_tokens: int


class Answer(BaseModel):
    id: str = Field(default_factory=lambda: secrets.token_hex(12))
    object: str = "list"
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str
    revision: str = Field(description="The revision whose tokenizer, labels and weights answered.")
    usage: Usage | None = None

    def response(self) -> Response:
        headers = {REVISION_HEADER: self.revision}
        return Response(self.model_dump_json(), headers=headers, media_type="application/json")


class Reply(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str


class Choice(BaseModel):
    index: int
    finish_reason: str | None
    logprobs: None = None


class TextChoice(Choice):
    text: str


class ChatChoice(Choice):
    message: Reply


class DeltaChoice(Choice):
    delta: dict[str, str]


class Completion(Answer):
    system_fingerprint: str = Field(description="The revision again.")
    choices: list[TextChoice | ChatChoice | DeltaChoice]


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str


class Embeddings(Answer):
    data: list[Embedding]


class Classification(BaseModel):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(Answer):
    labels: list[str] = Field(description="In the order of `probs`.")
    data: list[Classification]


class Ranked(BaseModel):
    index: int
    relevance_score: float
    document: dict[Literal["text"], str] | None


class Ranking(Answer):
    results: list[Ranked]


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = Field(description="The pool.")


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]
