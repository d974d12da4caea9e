"""What 200 runtime adapters cost one Triton: memory, and the latency of calling by name.

    python -m benchmarks.runtime_adapters [--adapters 200] [--calls 2000]

Triton, its ensembles and the router are real. The engine is the stand-in with a tiny Llama, and it
is on both sides of each comparison. It fails if an answer is wrong, but not if a target is missed.
"""

import argparse
import random
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import psutil
import transformers

from tests.llm import tiny
from tests.llm.engine_checks import engine_request
from tests.llm.server import as_input, triton_server
from triton_lora.api.recipe import EngineSettings, LoraSupport
from triton_lora.backends.tensorrt_llm.files import LORA_WEIGHTS_FILE
from triton_lora.export.contents import Contents
from triton_lora.export.repository import export_repository
from triton_lora.identity.names import ROUTER

PROMPT = tiny.PROMPTS[0]
STREAMS, STREAMED_TOKENS, ROUNDS = 8, 200, 5
MIB = 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--adapters", type=int, default=200)
    parser.add_argument("--calls", type=int, default=2000, help="of each way to call")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        base, repository = tiny.write_base(Path(scratch, "base")), Path(scratch, "models")
        adapters = {
            f"adapter-{seed}": tiny.write_adapter(base, Path(scratch, str(seed)), seed)
            for seed in range(arguments.adapters)
        }
        contents = Contents(
            str(base),
            {name: str(folder) for name, folder in adapters.items()},
            EngineSettings(backend="tensorrt-llm", precision="fp16", lora=LoraSupport(max_rank=8)),
            mode="Runtime",
            stand_in=True,
        )
        served = export_repository(contents, repository, report=lambda _: None).adapters
        texts = {name: tiny.greedy_text(base, folder, PROMPT) for name, folder in adapters.items()}
        weights = sum(path.stat().st_size for path in repository.glob(f"*/1/{LORA_WEIGHTS_FILE}"))
        prompt_ids = tiny.Reference(base).tokenizer.encode(PROMPT).ids
        with triton_server(repository) as server:
            print("| Measure | Figure | Target |\n|---|---|---|")
            measure_memory(server, served, texts, weights)
            measure_latency(server, served, prompt_ids, arguments.calls)
            measure_streaming(server, list(served))


def measure_memory(server, served, texts, weights):
    """From the engine alone to every adapter loaded and called, so the router counts as added."""
    server.client.load_model(next(iter(served.values())).engine)
    before = memory(server)
    for name, text in texts.items():
        server.client.load_model(name)
        if server.generate(name, PROMPT, tiny.TOKENS)["text_output"] != text:
            sys.exit(f"{name} does not answer as PEFT does")
    added = (memory(server) - before - weights) / MIB
    print(f"| Memory of {len(served)} adapters beyond their weights | {added:.0f} MiB | 300 MiB |")
    print(f"| Their weights | {weights / MIB:.1f} MiB | |")
    print(f"| Processes, with Triton's and the engine's | {len(processes(server))} | |")


def measure_latency(server, served, prompt_ids, calls):
    """One token, one call at a time on one gRPC stream, with the three ways shuffled."""
    results, draw = SimpleQueue(), random.Random(0)
    seconds = {"the engine": [], "the name": [], ROUTER: []}
    server.client.start_stream(lambda result, error: results.put(error or result))
    for _ in range(calls):
        name = draw.choice(list(served))
        ways = {
            "the engine": (
                served[name].engine,
                engine_request(prompt_ids, 1, served[name].task_id),
            ),
            "the name": (name, text_request(1)),
            ROUTER: (ROUTER, text_request(1) | {"adapter": np.array([[name]], object)}),
        }
        for way in draw.sample(list(ways), len(ways)):
            model, tensors = ways[way]
            inputs = [as_input(*each) for each in tensors.items()]
            start = time.perf_counter()
            server.client.async_stream_infer(model, inputs, enable_empty_final_response=True)
            while not is_final(results.get(timeout=60)):
                pass
            seconds[way].append(time.perf_counter() - start)
    server.client.stop_stream()
    direct = statistics.median(seconds.pop("the engine")) * 1000
    print(f"| Median call to the engine, with the task id | {direct:.2f} ms | |")
    for way, each in seconds.items():
        print(
            f"| Added by calling {way} | {statistics.median(each) * 1000 - direct:.2f} ms | 5 ms |"
        )


def measure_streaming(server, names):
    """The stand-in engine is the slower one, so the router is judged by its own CPU time."""
    (router,) = (each for each in processes(server) if ROUTER in " ".join(each.cmdline()))
    request = text_request(STREAMED_TOKENS) | {"stream": np.array([[True]])}

    def totals():
        tokens = sum(map(int, re.findall(r"generated (\d+) tokens", server.log())))
        return np.array([tokens, sum(router.cpu_times()[:2])])

    before = totals()
    with ThreadPoolExecutor(STREAMS) as clients:
        called = random.Random(0).choices(names, k=STREAMS * ROUNDS)
        list(clients.map(lambda name: list(server.stream(name, request)), called))
    tokens, seconds = totals() - before
    print(f"| Tokens streamed per CPU second of the router | {tokens / seconds:.0f} | |")


def text_request(max_tokens):
    return {"text_input": np.array([[PROMPT]], object), "max_tokens": np.int32([[max_tokens]])}


def is_final(result):
    if isinstance(result, Exception):
        raise result
    return result.get_response().parameters["triton_final_response"].bool_param


def processes(server):
    triton = psutil.Process(server.pid)
    return [triton, *triton.children(recursive=True)]


def memory(server):
    """Resident, with each shared page counted for every process that has it: an upper bound."""
    return sum(process.memory_info().rss for process in processes(server))


if __name__ == "__main__":
    main()
