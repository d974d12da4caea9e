"""The gateway's HTTP interface."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

from triton_lora.gateway import answers, requests
from triton_lora.gateway.directory import Directory
from triton_lora.gateway.encoding import Encoding
from triton_lora.gateway.errors import ErrorBody, RequestError, invalid
from triton_lora.gateway.generation import Generation
from triton_lora.gateway.guard import TALLY, Guard
from triton_lora.gateway.metrics import Metrics, Tally
from triton_lora.gateway.replica import Replica
from triton_lora.gateway.routing import Routes
from triton_lora.gateway.settings import Settings
from triton_lora.gateway.templates import Templates
from triton_lora.gateway.text_files import Library
from triton_lora.store.model_store import ModelStore

HEALTH = "/healthz"


def application(
    settings: Settings,
    directory: Directory,
    store: Callable[[], ModelStore],
    templates: Templates,
    metrics: Metrics,
) -> FastAPI:
    routes = Routes(directory, lambda address: Replica(address, settings.tls))
    library = Library(directory, store)
    generation, encoding = Generation(routes, library, templates), Encoding(routes, library)
    directory.on_change.append(lambda: metrics.keep_only({*directory.adapters, *directory.bases()}))
    app = FastAPI(
        title="triton-lora gateway",
        description="Text in and out for the pool's adapters. `model` is a LoraAdapter's name.",
        version=version("triton-lora-operator"),
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
    )
    app.add_middleware(Guard, settings=settings, metrics=metrics)
    for kind in (RequestError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)

    def admit(call: Request, model: str, texts: Sequence[object] = ()) -> Tally:
        tally: Tally = call.scope[TALLY]
        tally.endpoint = call.scope["path"].removeprefix("/v1/")
        routes.require(model)
        tally.adapter = model
        if len(texts) > settings.max_batch:
            raise invalid(f"Give at most {settings.max_batch} texts, and not {len(texts)}.")
        return tally

    def cards() -> dict[str, answers.ModelCard]:
        served = {name: each for name, each in directory.adapters.items() if each.addresses}
        served |= {name: next(iter(e.values())) for name, e in directory.bases().items()}
        return {
            name: answers.ModelCard(id=name, created=served[name].created, owned_by=settings.pool)
            for name in sorted(served)
        }

    @app.post("/v1/chat/completions", response_model=answers.Completion)
    async def chat(body: requests.ChatRequest, call: Request) -> Response:
        """Answers the messages, in the adapter's own chat template."""
        return await generation.answer(body, admit(call, body.model))

    @app.post("/v1/completions", response_model=answers.Completion)
    async def completions(body: requests.CompletionRequest, call: Request) -> Response:
        """Continues each prompt."""
        return await generation.answer(body, admit(call, body.model, body.prompt))

    @app.post("/v1/embeddings", response_model=answers.Embeddings)
    async def embeddings(body: requests.EmbeddingRequest, call: Request) -> Response:
        """Embeds each text as sentence-transformers does."""
        return (await encoding.embed(body, admit(call, body.model, body.input))).response()

    @app.post("/v1/rerank", response_model=answers.Ranking)
    async def rerank(body: requests.RerankRequest, call: Request) -> Response:
        """Orders the documents by their score for the query, the best first."""
        return (await encoding.rerank(body, admit(call, body.model, body.documents))).response()

    @app.post("/v1/classify", response_model=answers.Classifications)
    async def classify(body: requests.ClassifyRequest, call: Request) -> Response:
        """Gives each text's likeliest label, and the probability of every label."""
        return (await encoding.classify(body, admit(call, body.model, body.input))).response()

    @app.get("/v1/models")
    async def models() -> answers.ModelList:
        """Lists the names that can be called now."""
        return answers.ModelList(data=list(cards().values()))

    @app.get("/v1/models/{model}")
    async def model(model: str) -> answers.ModelCard:
        """Describes a name that can be called now."""
        if card := cards().get(model):
            return card
        raise RequestError(404, "model_not_found", f"This pool does not serve {model!r:.100}.")

    @app.get(HEALTH, include_in_schema=False)
    async def health() -> Response:
        return PlainTextResponse("ok\n")

    # The Guard checks the key. This lets the page at /docs ask for it.
    schema = app.openapi
    app.openapi = lambda: _with_key(schema())  # type: ignore[method-assign]
    return app


def _with_key(schema: dict[str, Any]) -> dict[str, Any]:
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return schema | {"security": [{"key": []}]}


async def _explain(call: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return error.response()
    if isinstance(error, RequestValidationError):
        return _refusal(error.errors()[0]).response()
    if not isinstance(error, HTTPException):
        return RequestError(500, "internal_error", "See the gateway's log.").response()
    if error.status_code == 400:
        return invalid("The body is not JSON in UTF-8, or is nested too deeply.").response()
    message = f"{call.method} {call.url.path:.100} is not supported. /docs lists what is."
    return RequestError(error.status_code, "unknown_url", message).response()


def _refusal(problem: dict[str, Any]) -> RequestError:
    place = ".".join(map(str, problem["loc"][1:]))[:200]
    if problem["type"] == "json_invalid":
        return invalid(f"The body is not JSON at character {place}: {problem['ctx']['error']}.")
    if not place:
        return invalid("The body must be a JSON object.")
    if problem["type"] == "extra_forbidden":
        message = f"{place} is not supported with this value. Leave it out. /docs lists the fields."
        return RequestError(400, "unsupported_parameter", message, place)
    return invalid(f"{place}: {problem['msg'].removeprefix('Value error, ')}.", place)
