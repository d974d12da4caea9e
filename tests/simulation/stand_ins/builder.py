"""A stand-in for the Jobs' steps. It reads and writes the store in the real ones' order.

A source's name says what it holds: `hf://acme/3` is the number 3, and BAD_SOURCES go wrong.
"""

from hashlib import sha256

from tests.simulation.stand_ins.backends import REQUEST, SIGNATURE, WEIGHTS, tensor_answer, weights
from triton_lora.api.recipe import Fit
from triton_lora.backends.registry import rules_of
from triton_lora.errors import Refusal
from triton_lora.identity.jobs import JobResult
from triton_lora.identity.keys import artifact_key, export_key
from triton_lora.identity.manifests import Artifact, Bundle, EngineFacts
from triton_lora.identity.parts import NO_ADAPTER, is_packing
from triton_lora.router.signature import TEXT_SIGNATURE
from triton_lora.verification.generations import TEXT, encode_text, greedy_request
from triton_lora.verification.probes import Probe, Probes

_BAD_WEIGHTS = {"unloadable": b"?", "failing": weights(None), "wrong": weights(-9999)}
BAD_SOURCES = ("missing", "unbuildable", *_BAD_WEIGHTS)
_ENGINE = EngineFacts(
    precision="fp32",
    tensor_parallelism=1,
    max_batch_size=1,
    max_input_length=4,
    max_sequence_length=5,
    end_ids=[1],
    kv_bytes_per_token=1,
)


def right_answer(base, source, scale):
    """Always above 0."""
    return 1000 * int(base) + 10 * int(source) + int(scale)


def source_of(answer):
    return str(answer // 10 % 100)


def run_step(step, store):
    return {"snapshot": _fetch, "inspect": _fetch, "export": _export, "build": _build}[step.name](
        step, store
    )


def _fetch(step, store):
    uri, is_base = step.fetch.source.uri, step.name == "snapshot"
    kind, content = "bases" if is_base else "adapters", uri.rpartition("/")[2].encode()
    if content == b"missing":
        raise Refusal("SourceNotFound", f"{uri} does not exist.")
    if not is_base:
        _content(store, "bases", step.base)
    digest = f"sha256:{sha256(content).hexdigest()}"
    if store.find(kind, digest, Bundle) is None:
        _store(store, kind, digest, content)
    fit = None if is_base else Fit(task="text-classification")
    return JobResult(digest=digest, resolved=uri, fit=fit)


def _export(step, store):
    if store.find("exports", key := export_key(step.recipe), Bundle) is None:
        _store(store, "exports", key, _content(store, "bases", step.recipe.base).encode())
    return JobResult()


def _build(step, store):
    recipe, key = step.recipe, artifact_key(step.recipe, step.target)
    if store.find("artifacts", key, Bundle):
        return JobResult()
    base, shared = _content(store, "bases", recipe.base), {}
    if not rules_of(recipe.engine.backend).generates_text:
        shared = store.require("exports", export_key(recipe), Bundle).files
    bare = answer = right_answer(base, 0, 0)
    data = weights(bare)
    if recipe.adapter != NO_ADAPTER:
        source = _content(store, "adapters", recipe.adapter)
        if source == "unbuildable":
            raise Refusal("BuildFailed", "The engine cannot be built.")
        answer = right_answer(base, 99 if source in _BAD_WEIGHTS else source, recipe.options.scale)
        data = _BAD_WEIGHTS.get(source) or weights(answer - bare * is_packing(recipe))
    upload = store.begin("artifacts", key)
    upload.commit(
        Artifact(
            upload=upload.name,
            files=shared | {WEIGHTS: upload.add_bytes(f"files/{WEIGHTS}", data)},
            recipe=recipe,
            target=step.target,
            signature=TEXT_SIGNATURE
            if rules_of(recipe.engine.backend).generates_text
            else SIGNATURE,
            probes=upload.add_bytes("probes.safetensors", _probes(recipe, bare, answer).to_bytes()),
            toolchain={},
            llm=_ENGINE
            if rules_of(recipe.engine.backend).generates_text and not is_packing(recipe)
            else None,
            task_id=answer if is_packing(recipe) else None,
        )
    )
    return JobResult()


def _probes(recipe, bare, answer):
    if rules_of(recipe.engine.backend).generates_text:
        texts = ({TEXT: encode_text(str(each))} for each in (bare, answer))
        return Probes([Probe(greedy_request("?"), *texts)], {})
    return Probes([Probe(REQUEST, tensor_answer(bare), tensor_answer(answer))], {"y": 0})


def _store(store, kind, key, content):
    upload = store.begin(kind, key)
    file = upload.add_bytes("files/content", content)
    upload.commit(Bundle(upload=upload.name, files={"content": file}))


def _content(store, kind, key):
    return store.read_file(store.require(kind, key, Bundle).files["content"]).decode()
