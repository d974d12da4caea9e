"""One real Triton with the router, an engine that caches two adapters, and an llmapi model."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.llm import tiny
from tests.llm.builds import build_merged, build_packed, build_shared
from tests.llm.server import EXPLICIT, Server, triton_server
from triton_lora.api.serving import LoraCache, ServingSettings
from triton_lora.backends.tensorrt_llm.serve import engine_folder
from triton_lora.identity.keys import fingerprint
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.names import ROUTER, engine_model, revision_model
from triton_lora.router.config import revision_folder, router_folder
from triton_lora.router.files import router_files
from triton_lora.router.signature import TEXT_SIGNATURE
from triton_lora.triton.config import alias_config_text

RUNTIME = ("red", "green", "blue", "white")
ENGINE = {"precision": "bf16", "max_sequence_length": 500}
SERVING = ServingSettings(lora_cache=LoraCache(host_memory="1Ki"))


@dataclass(frozen=True)
class Served:
    server: Server
    references: dict
    task_ids: dict
    tokenizer: Tokenizer
    repository: Path

    def text(self, name, prompt=tiny.PROMPTS[0], tokens=tiny.TOKENS):
        return self.references[name].answer(prompt, tokens).text

    def weights_sent(self, name):
        return self.server.log().count(f"received weights of task {self.task_ids[name]}")


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    repository, base_folder = folder / "repository", tiny.write_base(folder / "base")
    references, task_ids, loaded = {}, {}, []

    def write(model, order, built=None):
        version = repository / model / "1"
        version.mkdir(parents=True)
        (version.parent / "config.pbtxt").write_text(order.config)
        for name, text in order.texts.items():
            (version / name).write_text(text)
        for name, path in built.files.items() if built else ():
            (version / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, version / name)

    def add_engine(built):
        name = engine_model(fingerprint(len(loaded)))
        write(name, engine_folder(name, built.llm, SERVING, str(repository)), built)
        loaded.append(name)
        return name, built.llm

    def add_adapter(name, engine, packed=None):
        revision = revision_model(name, fingerprint(name))
        task_ids[name] = packed and packed.task_id
        write(revision, revision_folder(revision, *engine, task_ids[name]), packed)
        write(name, ModelFolder(config=alias_config_text(name, revision, TEXT_SIGNATURE, "0")))
        references[name] = tiny.Reference(base_folder, folder / name)
        loaded.append(name)

    write(ROUTER, router_folder())
    for name, data in router_files().items():
        (repository / ROUTER / "1" / name).write_bytes(data)
    shared = add_engine(
        build_shared(base_folder, folder / "shared", lora={"max_rank": 4}, **ENGINE)
    )
    for seed, name in enumerate((*RUNTIME, "later"), start=1):
        inputs = (base_folder, tiny.write_adapter(base_folder, folder / name, seed))
        out = folder / f"{name}-built"
        if name in RUNTIME:
            add_adapter(name, shared, build_packed(*inputs, out, **ENGINE))
        else:
            add_adapter(name, add_engine(build_merged(*inputs, out, llmapi=True, **ENGINE)))
    flags = [*EXPLICIT, *(f"--load-model={name}" for name in loaded)]
    flags.append("--grpc-header-forward-pattern=X-.*")
    tokenizer = Tokenizer.from_file(str(base_folder / "tokenizer.json"))
    with triton_server(repository, flags) as server:
        yield Served(server, references, task_ids, tokenizer, repository)
