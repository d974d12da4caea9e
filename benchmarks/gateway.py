"""What the gateway costs: against a direct call to Triton, and against vLLM's own server.

    python -m benchmarks.gateway [--only embeddings|tokens] [--rounds 3]

It runs on the sandbox with real vLLM. The two sides of each comparison take turns. It fails if a
request fails or the sides answer differently, but not if a target is missed.
"""

import argparse
import base64
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import transformers
import tritonclient.grpc
from huggingface_hub import snapshot_download

from tests.e2e.cluster import eventually, triton_at
from tests.gateway import public_models
from triton_lora.backends.vllm.version.startup import ENVIRONMENT
from triton_lora.sandbox.install import vllm_variables
from triton_lora.sandbox.lifecycle import running
from triton_lora.sandbox.processes import kill_session
from triton_lora.sandbox.session import Session, has_settled, holds, manifest

CLIENTS = ADAPTERS = 8
SECONDS, CALLS, TOKENS, LENGTH = 4, 300, 48, 256
QUERY = "How do I change the address on an order that has already been shipped?"
PASSAGE = " ".join([QUERY] * 8)
QUESTION = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=["embeddings", "tokens"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with running(folder / "sandbox", vllm=arguments.only != "embeddings") as state:
            session = Session(state)
            if arguments.only != "tokens":
                measure_embeddings(session, folder, arguments.rounds)
            if arguments.only != "embeddings":
                measure_tokens(session, folder, arguments.rounds)


def serve(session, model, adapters, engine, **spec):
    source = {"uri": f"hf://{model}"}
    session.kubectl.apply(
        manifest("BaseModel", "base", pool="triton", source=source, engine=engine)
    )
    for name, folder in adapters.items():
        source = {"uri": session.upload(folder, name)}
        session.kubectl.apply(
            manifest("LoraAdapter", name, baseModel="base", source=source, **spec)
        )
    for name in adapters:
        adapter = next(filter(has_settled, session.watch(f"lora/{name}", 900)))
        if not holds(adapter, "Ready"):
            sys.exit(json.dumps(adapter["status"]["conditions"], indent=1))


def scale(session, count):
    session.kubectl("scale", "deployment/triton", f"--replicas={count}")
    eventually(lambda: len(session.kubectl.get("pods", "--selector=app=triton")["items"]) == count)
    return list(session.ready_replicas().values())


class Api:
    """One connection to an OpenAI API, with less work of its own than the `openai` package."""

    def __init__(self, url, key=""):
        self._connection = HTTPConnection(url.removeprefix("http://"), timeout=600)
        self._headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}

    def post(self, path, **body):
        self._connection.request("POST", f"/v1/{path}", json.dumps(body).encode(), self._headers)
        answer = self._connection.getresponse()
        if answer.status != 200:
            raise RuntimeError(answer.read())
        return answer


def gateway_of(session):
    return Api(session.state.url("gateway"), session.state.secret_for("gateway"))


def measure_embeddings(session, folder, rounds):
    model = public_models.EMBEDDER
    serve(session, model, {"embed": public_models.write_adapter(model, folder / "embed", 1)}, {})
    tokenizer = transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def direct(host, text):
        client, wanted = (
            triton_at(host),
            [tritonclient.grpc.InferRequestedOutput("sentence_embedding")],
        )

        def call():
            ids = np.array([tokenizer.encode(text).ids], np.int64)
            inputs = [
                tritonclient.grpc.InferInput(name, ids.shape, "INT64").set_data_from_numpy(values)
                for name, values in (("input_ids", ids), ("attention_mask", np.ones_like(ids)))
            ]
            return client.infer("embed", inputs, outputs=wanted).as_numpy("sentence_embedding")[0]

        return call

    def through_gateway(host, text):
        api = gateway_of(session)

        def call():
            answer = api.post("embeddings", model="embed", input=text, encoding_format="base64")
            packed = json.loads(answer.read())["data"][0]["embedding"]
            return np.frombuffer(base64.b64decode(packed), np.float32)

        return call

    print("| Replicas | Tokens | Direct, ms | Ours | Added | Direct, a second | Ours | Ratio |")
    print("|---|---|---|---|---|---|---|---|")
    for replicas in (2, 1):
        hosts = scale(session, replicas)
        for text in (QUERY, PASSAGE):
            sides = [
                [way(hosts[n % replicas], text) for n in range(CLIENTS)]
                for way in (direct, through_gateway)
            ]
            if not np.allclose(sides[0][0](), sides[1][0](), atol=1e-5):
                sys.exit("The gateway's embedding differs from Triton's")
            times, rates = ([], []), ([], [])
            for _ in range(rounds):
                for number in range(CALLS // rounds):
                    for side, found in zip(sides, times, strict=True):
                        found.append(milliseconds(side[number % replicas]))
                for side, found in zip(sides, rates, strict=True):
                    found.append(calls_a_second(side))
            (before, after), (old, new) = (
                map(statistics.median, times),
                map(statistics.median, rates),
            )
            print(
                f"| {replicas} | {len(tokenizer.encode(text))} | {before:.1f} | {after:.1f} "
                f"| {after - before:.2f} | {old:.0f} | {new:.0f} | {new / old:.0%} |",
                flush=True,
            )
    session.kubectl("delete", "lora/embed", "basemodel/base")


def milliseconds(call):
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)


def calls_a_second(clients):
    start = time.perf_counter()

    def count(call):
        done = 0
        while time.perf_counter() < start + SECONDS:
            call()
            done += 1
        return done

    with ThreadPoolExecutor(len(clients)) as threads:
        return sum(threads.map(count, clients)) / (time.perf_counter() - start)


def measure_tokens(session, folder, rounds):
    model = public_models.CHAT
    adapters = {
        f"chat-{seed}": public_models.write_adapter(model, folder / f"chat-{seed}", seed)
        for seed in range(ADAPTERS)
    }
    scale(session, 1)
    lora = {"maxRank": 8, "targetModules": ["q_proj", "v_proj"]}
    engine = {"backend": "vllm", "precision": "fp32", "maxSequenceLength": LENGTH, "lora": lora}
    serve(session, model, adapters, engine, mode="Runtime")
    (settings,) = session.state.data.glob("pods/*/repository/*/1/engine.json")
    with vllm_server(session.state, json.loads(settings.read_text()), adapters, folder) as url:
        sides = [lambda: Api(url), lambda: gateway_of(session)]
        texts = [tokens_a_second(side, list(adapters))[1] for side in sides]
        if texts[0] != texts[1]:
            sys.exit(f"vLLM's server and the gateway answer differently: {texts}")
        # Many short turns, in both orders: a shared machine's speed changes within seconds.
        rates = ([], [])
        for side in (0, 1, 1, 0) * 4 * rounds:
            rates[side].append(tokens_a_second(sides[side], list(adapters))[0])
    own, ours = map(statistics.harmonic_mean, rates)
    ratios = [b / a for a, b in zip(*rates, strict=True)]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print("\n| vLLM's server, tokens a second | Ours | Ratio | Standard error |\n|---|---|---|---|")
    print(f"| {own:.1f} | {ours:.1f} | {ours / own:.0%} | {error:.0%} |")


def tokens_a_second(connect, names):
    """Each client streams an answer of its own adapter. Returns the rate, and their texts."""

    def chat(name):
        options = {"stream": True, "stream_options": {"include_usage": True}}
        asked = {"messages": QUESTION, "max_tokens": TOKENS, "temperature": 0}
        lines = connect().post("chat/completions", model=name, **asked, **options)
        *chunks, last = (json.loads(each[6:]) for each in lines if each.startswith(b"data: {"))
        text = "".join(each["choices"][0]["delta"].get("content") or "" for each in chunks)
        return last["usage"]["completion_tokens"], text

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as threads:
        counts, texts = zip(*threads.map(chat, names), strict=True)
    return sum(counts) / (time.perf_counter() - start), texts


@contextmanager
def vllm_server(state, settings, adapters, folder):
    """Starts vLLM's server with the arguments and the environment of our own engine."""
    model = snapshot_download(public_models.CHAT, allow_patterns=["*.json", "model.safetensors"])
    command = [state.vllm / "python", "-m", "vllm.entrypoints.openai.api_server"]
    command += [f"--model={model}", f"--host={state.host}", "--port=18000"]
    command += ["--enforce-eager", "--disable-log-stats", "--generation-config=vllm"]
    for name, value in settings["arguments"].items():
        values = [] if value is True else value if isinstance(value, list) else [str(value)]
        command += [f"--{name.replace('_', '-')}", *values]
    command += ["--lora-modules", *(f"{name}={path}" for name, path in adapters.items())]
    variables = ENVIRONMENT | vllm_variables(state.vllm, folder) | {"TORCH_COMPILE_DISABLE": "1"}
    variables["LD_LIBRARY_PATH"] = str(state.toolchain.prefix / "lib")
    log = folder / "vllm.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command,
            env=variables | {"HOME": os.fspath(folder)},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def answers():
        if server.poll() is not None:
            sys.exit(log.read_text()[-4000:])
        with suppress(OSError):
            return Api(url).post("completions", model=model, prompt="A", max_tokens=1)

    url = f"http://{state.host}:18000"
    try:
        eventually(answers, 300, longest_pause=1)
        yield url
    finally:
        kill_session(server.pid, f"{state.shared_memory_prefix}vllm-")
        server.wait()


if __name__ == "__main__":
    main()
