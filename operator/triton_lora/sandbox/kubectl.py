"""The real kubectl and helm, pointed at one cluster."""

import json
import os
import subprocess
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.errors import Outage
from triton_lora.sandbox.state import SandboxState

_TIMEOUT_SECONDS = 300


class Kubectl:
    def __init__(self, state: SandboxState | None) -> None:
        """Without a sandbox, it uses the programs on PATH and the cluster in KUBECONFIG."""
        self._bin = state.toolchain.bin if state else Path()
        # HELM_* would send helm to whichever cluster the user last worked on.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HELM_")}
        # They end too soon for Go's garbage collector to be worth its time.
        self._environment = {"GOGC": "800"} | inherited | (state.environment() if state else {})

    def __call__(self, *arguments: str, text: str = "", program: str = "kubectl") -> str:
        done = subprocess.run(
            [self._bin / program, *arguments],
            env=self._environment,
            input=text,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
        if done.returncode:
            raise Outage("CommandFailed", f"{program} {' '.join(arguments)}: {done.stderr.strip()}")
        return done.stdout

    def apply(self, *objects: Json) -> str:
        listing = {"apiVersion": "v1", "kind": "List", "items": objects}
        return self("apply", "-f", "-", text=json.dumps(listing))

    def get(self, *arguments: str) -> Json:
        return dict(json.loads(self("get", *arguments, "-o", "json")))

    def stream(self, *arguments: str) -> "subprocess.Popen[bytes]":
        command = [str(self._bin / "kubectl"), *arguments]
        return subprocess.Popen(command, env=self._environment, stdout=subprocess.PIPE)
