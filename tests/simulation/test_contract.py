"""What the operator relies on in Triton. Each test runs on the real one and on the simulated."""

import asyncio
import itertools
import random
import shutil
import time
from contextlib import asynccontextmanager

import pytest

from tests.llm.server import triton_server
from tests.simulation.stand_ins.backends import REQUEST, SIGNATURE, WEIGHTS, weights
from tests.simulation.stand_ins.triton import SimulatedTriton
from tests.simulation.stand_ins.triton_service import TritonService, grpc_server
from tests.soak import SOAK
from triton_lora.api.serving import ServingSettings
from triton_lora.identity.names import READINESS_MODEL
from triton_lora.triton import config as configs
from triton_lora.triton.client import Triton
from triton_lora.triton.errors import TritonError

pytestmark = pytest.mark.slow

MODEL = f"""
import json, numpy, triton_python_backend_utils as triton
class TritonPythonModel:
    def initialize(self, args):
        self.answer = json.load(open(args["model_repository"] + "/1/{WEIGHTS}"))["answer"]
    def execute(self, requests):
        y = numpy.full((1, 1), float(self.answer), numpy.float32)
        return [triton.InferenceResponse([triton.Tensor("y", y)]) for _ in requests]
""".encode()
WIDER = SIGNATURE.model_copy(update={"max_batch_size": 8})
_prefixes = (f"t{number}-" for number in itertools.count())


class Subject:
    """Triton through the operator's own client, under names that no other test has."""

    def __init__(self, triton, folder, prefix):
        self.triton, self.folder, self.prefix = triton, folder, prefix

    def put(self, name, data):
        name = self.prefix + name
        config = configs.model_config_text(name, "python", SIGNATURE, ServingSettings())
        # A file in its place keeps Python from writing a cache, which would count as a change.
        files = {"1/model.py": MODEL, f"1/{WEIGHTS}": data, "1/__pycache__": b""}
        (self.folder / name / "1").mkdir(parents=True, exist_ok=True)
        for path, content in (files | {"config.pbtxt": config.encode()}).items():
            (self.folder / name / path).write_bytes(content)

    def remove(self, name):
        shutil.rmtree(self.folder / (self.prefix + name), ignore_errors=True)

    async def load(self, name):
        return await _outcome(self.triton.load(self.prefix + name))

    async def unload(self, name):
        return await _outcome(self.triton.unload(self.prefix + name))

    async def switch(self, target, signature=SIGNATURE, alias="alias"):
        alias = self.prefix + alias
        config = configs.alias_config(alias, self.prefix + target, signature, "0")
        return await _outcome(self.triton.load_inline(alias, config, configs.ALIAS_FILES))

    async def ask(self, name="alias"):
        try:
            return (await self.triton.infer(self.prefix + name, REQUEST))["y"].item()
        except TritonError:
            return None

    async def target(self, name="alias"):
        config = await self.triton.config(self.prefix + name)
        return config and configs.alias_target(config).removeprefix(self.prefix)

    async def counts(self):
        return {
            name.removeprefix(self.prefix): counts[:2]
            for name, counts in (await self.triton.request_counts()).items()
            if name.startswith(self.prefix)
        }

    async def comes_to_count(self, expected):
        """Triton counts a request only after it has sent the answer."""
        deadline = time.monotonic() + 30
        while (counts := await self.counts()) != expected and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        assert counts == expected

    async def is_loaded(self, name):
        return await self.triton.is_loaded(self.prefix + name)


async def _outcome(call):
    try:
        await call
    except TritonError as error:
        return "not found" if "failed to poll" in error.message else type(error).__name__
    return "ok"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    with triton_server(folder) as server:
        yield server.grpc, folder


@asynccontextmanager
async def connected(address, folder):
    subject = Subject(Triton(address), folder, next(_prefixes))
    try:
        yield subject
    finally:
        for name in await subject.counts():
            await subject.unload(name)
        await subject.triton.close()


@asynccontextmanager
async def simulated(folder):
    def files_of(name):
        paths = (path for path in (folder / name).rglob("*") if path.is_file())
        return {path.relative_to(folder / name).as_posix(): path.read_bytes() for path in paths}

    service = TritonService(SimulatedTriton(files_of), lambda name, inline: 0 if inline else 0.05)
    async with grpc_server(service) as port, connected(f"127.0.0.1:{port}", folder) as subject:
        yield subject


def contract(story):
    @pytest.mark.parametrize("kind", ["real", "simulated"])
    def test(kind, request, tmp_path):
        async def run(opening):
            async with opening as subject:
                for name, answer in (("one", 1), ("two", 2), ("failing", None)):
                    subject.put(name, weights(answer))
                subject.put("broken", b"?")
                await story(subject)

        is_real = kind == "real"
        asyncio.run(
            run(connected(*request.getfixturevalue("real")) if is_real else simulated(tmp_path))
        )

    return test


@contract
async def test_a_switch_loads_its_target_leaves_the_old_one_and_starts_its_count_again(triton):
    assert (await triton.target(), await triton.ask()) == (None, None)
    assert await triton.switch("one") == "ok"
    assert (await triton.target(), await triton.ask(), await triton.ask("one")) == ("one", 1, 1)
    await triton.comes_to_count({"alias": (1, 0), "one": (2, 0)})
    assert await triton.load("one") == "ok"
    await triton.comes_to_count({"alias": (1, 0), "one": (2, 0)})
    assert await triton.switch("failing") == "ok"
    await triton.comes_to_count({"alias": (0, 0), "one": (2, 0), "failing": (0, 0)})
    assert await triton.ask() is None
    await triton.comes_to_count({"alias": (0, 2), "one": (2, 0), "failing": (0, 1)})


@contract
async def test_a_failed_switch_takes_the_alias_down_and_no_other(triton):
    await triton.switch("one", alias="other")
    for target, signature in (("absent", SIGNATURE), ("broken", SIGNATURE), ("one", WIDER)):
        assert await triton.switch("one") == "ok"
        assert await triton.switch(target, signature) != "ok"
        assert (await triton.target(), await triton.ask()) == (None, None)
        assert await triton.ask("other") == 1


@contract
async def test_an_alias_goes_and_comes_with_its_target(triton):
    await triton.switch("one")
    assert await triton.unload("one") == "ok"
    assert (await triton.is_loaded("one"), await triton.ask("one")) == (False, None)
    assert (await triton.counts(), await triton.ask()) == ({}, None)
    assert await triton.load("one") == "ok"
    assert await triton.ask() == 1
    assert await triton.unload("alias") == "ok"
    assert list(await triton.counts()) == ["one"]
    assert await triton.unload("unknown") == "ok"


@contract
async def test_a_switch_reads_the_folder_of_its_target_again(triton):
    await triton.switch("one")
    triton.put("one", weights(3))
    assert await triton.ask() == 1
    assert await triton.switch("one", alias="trial") == "ok"
    assert await triton.ask() == 3
    triton.put("one", b"?")
    assert (await triton.load("one"), await triton.ask()) == ("TritonError", 3)

    await triton.load("two")
    triton.remove("two")
    assert await triton.switch("two") == "not found"
    assert (await triton.target(), await triton.ask()) == ("two", 2)


@contract
async def test_the_readiness_model_loads_without_a_folder(triton):
    client = triton.triton
    assert await triton.load("absent") == "not found"
    await client.load_inline(
        READINESS_MODEL, configs.readiness_config(READINESS_MODEL), configs.READINESS_FILES
    )
    assert READINESS_MODEL in await client.request_counts()
    await client.unload(READINESS_MODEL)
    assert not await client.is_loaded(READINESS_MODEL)


@pytest.mark.parametrize("seed", range(SOAK))
def test_both_end_alike_after_each_of_many_calls(seed, real, tmp_path):
    chance = random.Random(seed)
    aliases, models = ("alias", "trial"), ("one", "two", "broken", "absent")

    async def step(triton, verb, model, alias):
        calls = {
            "load": lambda: triton.load(model),
            "unload": lambda: triton.unload(model),
            "withdraw": lambda: triton.unload(alias),
            "switch": lambda: triton.switch(model, alias=alias),
            "misfit": lambda: triton.switch(model, WIDER, alias),
        }
        succeeded = await calls[verb]() == "ok"
        answers = [(await triton.target(each), await triton.ask(each)) for each in aliases]
        return succeeded, answers

    async def run():
        async with connected(*real) as theirs, simulated(tmp_path) as ours:
            for each in (theirs, ours):
                for name, data in (("one", weights(1)), ("two", weights(2)), ("broken", b"?")):
                    each.put(name, data)
            calls = []
            for _ in range(20):
                verb = chance.choice(("load", "unload", "withdraw", "switch", "switch", "misfit"))
                call = (verb, *chance.choices(models, (4, 4, 1, 1)), chance.choice(aliases))
                calls.append(call)
                assert await step(ours, *call) == await step(theirs, *call), calls
                await theirs.comes_to_count(await ours.counts())

    asyncio.run(run())
