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
from triton_lora.verification.samples import SAMPLES_FILE, samples_to_bytes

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


def run_step(step, store, changed):
    """`changed` has, by address, what a source holds now in place of what its name says."""
    if step.name in ("export", "build"):
        return (_export if step.name == "export" else _build)(step, store)
    if step.name == "snapshot":
        digest = _keep(store, "bases", *_download(step.fetch.source, changed))
        return JobResult(digest=digest, resolved=step.fetch.source.uri)
    return _inspect(step, store, changed)


def _download(source, changed):
    content = changed.get(source.uri, source.uri.rpartition("/")[2]).encode()
    if content == b"missing":
        raise Refusal("SourceNotFound", f"{source.uri} does not exist.")
    digest = f"sha256:{sha256(content).hexdigest()}"
    if source.digest not in (None, digest):
        raise Refusal("DigestMismatch", f"{source.uri} has the digest {digest}.")
    return digest, content


def _keep(store, kind, digest, content):
    if content and store.find(kind, digest, Bundle) is None:
        _store(store, kind, digest, content)
    return digest


def _inspect(step, store, changed):
    """The stack is stored but changes no answer, and the samples ask for nothing."""

    def files(asked):
        if asked.pinned and store.find("adapters", asked.pinned, Bundle):
            return asked.pinned, None
        return _download(asked.pinned_at or asked.fetch.source, changed)

    fetched = [files(each) for each in (step, *(step.stack or ()))]
    _content(store, "bases", step.base)
    result = JobResult(resolved=step.fetch.source.uri, fit=Fit(task="text-classification"))
    if step.samples:
        digest, data = _download(step.samples.source, changed)[0], samples_to_bytes([])
        result = result.replace(samples_digest=digest, samples_key=sha256(data).hexdigest())
        if store.find("samples", result.samples_key, Bundle) is None:
            _store(store, "samples", result.samples_key, data, SAMPLES_FILE)
    digest, *stack = (_keep(store, "adapters", *each) for each in fetched)
    return result.replace(digest=digest, stack=stack or None)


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
        _content(store, "exports", export_key(recipe))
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


def _store(store, kind, key, content, name="content"):
    upload = store.begin(kind, key)
    file = upload.add_bytes(f"files/{name}", content)
    upload.commit(Bundle(upload=upload.name, files={name: file}))


def _content(store, kind, key):
    return store.read_file(store.require(kind, key, Bundle).files["content"]).decode()
