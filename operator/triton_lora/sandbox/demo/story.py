"""Version 1, version 2, a broken one, and back to version 1, under traffic."""

import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Literal

from triton_lora.api.conditions import READY, STALLED
from triton_lora.api.model import Json
from triton_lora.errors import Outage, Refusal
from triton_lora.sandbox.demo.screen import Screen
from triton_lora.sandbox.install import install_toolchain
from triton_lora.sandbox.lifecycle import running
from triton_lora.sandbox.session import Session, condition, has_settled, holds, manifest
from triton_lora.sandbox.state import NO_TELEMETRY
from triton_lora.sandbox.traffic import Traffic
from triton_lora.sandbox.workloads import POOL

Kind = Literal["classifier", "llm", "diffusion"]

_NAME = "support"
# The base is downloaded during the first rollout, perhaps over a slow line.
_ROLLOUT_SECONDS = 600


def run_demo(kind: Kind, vllm: bool = False) -> int:
    # Before the libraries that train are imported.
    os.environ.update(NO_TELEMETRY)
    install_toolchain()
    screen = Screen()
    with tempfile.TemporaryDirectory(prefix="triton-lora-demo-") as name:
        folder = Path(name)
        screen.heading("1. A local cluster: Kubernetes, MinIO, two Triton replicas, the operator")
        with running(folder / "sandbox", vllm=vllm) as state:
            traffic = Story(screen, Session(state)).play(folder, kind)
    screen.heading("Result")
    screen.tally(traffic)
    for failure in traffic.failures[:5]:
        screen.say(failure, "red")
    failed = len(traffic.failures)
    screen.say(
        f"{traffic.answers.total() + failed:,} requests, {failed} failed, "
        f"in {screen.seconds:.0f} s. Each answer was compared with PEFT's own.",
        "bold red" if failed else "bold green",
    )
    return int(failed > 0)


class Story:
    def __init__(self, screen: Screen, session: Session) -> None:
        self._screen = screen
        self._session = session
        self._traffic: Traffic | None = None

    def play(self, folder: Path, kind: Kind) -> Traffic:
        screen, session = self._screen, self._session
        has_vllm, backend = (
            bool(session.state.vllm),
            "tensorrtllm" if kind == "llm" else "onnxruntime",
        )
        rest = "vLLM is real, on the CPU" if has_vllm else f"the {backend} backend is Python"
        screen.say(f"Stand-ins: pods run as local processes, and {rest}.")
        self._show("get", "pods")

        screen.heading("2. Train two adapters")
        with screen.busy(lambda: "Training"):
            from triton_lora.sandbox.demo import replies, training

            if kind == "diffusion":
                from triton_lora.sandbox.demo import styles

                example = styles.prepare(folder, session)
            elif kind == "llm":
                example = replies.prepare(folder, "vllm" if has_vllm else "tensorrt-llm")
            else:
                example = training.prepare(folder)
        screen.say(f"{example.about} v3 has a NaN in its weights.")
        folders = {**example.versions, "v3": training.write_diverged(folder / "v2", folder / "v3")}
        uris = {name: session.upload(each, f"{_NAME}/{name}") for name, each in folders.items()}
        hosts = list(session.ready_replicas().values())

        def adapter(version: str) -> Json:
            spec = {"baseModel": example.base_name, "source": {"uri": uris[version]}}
            return manifest("LoraAdapter", _NAME, **spec, **example.adapter_spec)

        def ask() -> None:
            with closing(example.protocols["HTTP"](hosts[0])) as client:
                for line in example.describe(client.infer(_NAME, example.inputs)):
                    screen.say(f"Triton: {line}", "bold")

        screen.heading("3. Apply version 1")
        base = manifest("BaseModel", example.base_name, pool=POOL, **example.base_spec)
        self._roll_out(adapter("v1"), READY, base)
        ask()
        self._traffic = Traffic(
            hosts, _NAME, example.inputs, example.recognise, protocols=example.protocols
        )
        with self._traffic:
            for heading, applied, outcome, serving in (
                ("4. Start HTTP and gRPC traffic, and apply version 2", "v2", READY, "v2"),
                (
                    "5. Apply a broken version: it is refused, and version 2 keeps serving",
                    "v3",
                    STALLED,
                    "v2",
                ),
                ("6. Go back to version 1: no Job and no build", "v1", READY, "v1"),
            ):
                screen.heading(heading)
                self._roll_out(adapter(applied), outcome)
                if not self._traffic.await_only(serving):
                    raise Refusal("DemoFailed", f"Not every replica answers as {serving} does.")
                ask()
            example.encore(screen)
        if example.text_call:
            screen.heading("7. Send text to the gateway, which tokenises it")
            self._curl(*example.text_call)
        return self._traffic

    def _curl(self, path: str, fields: Json) -> None:
        body = json.dumps({"model": _NAME, **fields})
        command = (
            f'curl -sS --fail-with-body "$OPENAI_BASE_URL/{path}" \\\n'
            f'  -H "Authorization: Bearer $OPENAI_API_KEY" \\\n  -d {shlex.quote(body)}'
        )
        state = self._session.state
        # The toolchain has a curl, for a machine without one.
        search = {"PATH": f"{os.environ.get('PATH', os.defpath)}:{state.toolchain.bin}"}
        environment = os.environ | state.environment() | search
        done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
        self._screen.command(command, done.stdout + done.stderr)
        if done.returncode:
            raise Refusal("DemoFailed", "The gateway did not answer.")

    def _roll_out(self, adapter: Json, outcome: str, *others: Json) -> None:
        screen, session = self._screen, self._session
        screen.manifests(*others, adapter)
        screen.command("kubectl apply -f -", session.kubectl.apply(*others, adapter))
        shown = None
        with screen.busy(self._traffic_line):
            for adapter in self._watch():
                ready = condition(adapter, READY)
                if ready and ready["reason"] != shown:
                    shown = ready["reason"]
                    end = "green" if holds(adapter, READY) else "red"
                    screen.progress(
                        shown, ready["message"], end if has_settled(adapter) else "yellow"
                    )
                if has_settled(adapter):
                    break
        self._show("get", "lora")
        if not holds(adapter, outcome):
            raise Refusal("DemoFailed", f"The adapter should now be {outcome}, and is not.")

    def _watch(self) -> Iterator[Json]:
        try:
            yield from self._session.watch(f"lora/{_NAME}", _ROLLOUT_SECONDS)
        except TimeoutError as error:
            raise Outage("DemoFailed", str(error)) from error

    def _show(self, *arguments: str) -> None:
        self._screen.command(" ".join(("kubectl", *arguments)), self._session.kubectl(*arguments))

    def _traffic_line(self) -> str:
        if self._traffic is None:
            return ""
        counts = ", ".join(f"{n:,} by {name}" for name, n in sorted(self._traffic.totals().items()))
        return f"Requests answered: {counts or 0}. Failed: {len(self._traffic.failures)}."
