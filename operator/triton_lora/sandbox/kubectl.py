"""The real kubectl and helm, pointed at one sandbox."""

import json
import os
import subprocess

from triton_lora.api.model import Json
from triton_lora.errors import Outage
from triton_lora.sandbox.state import SandboxState

_TIMEOUT_SECONDS = 300


class Kubectl:
    def __init__(self, state: SandboxState) -> None:
        self._state = state

    def __call__(self, *arguments: str, text: str | None = None) -> str:
        return self.run("kubectl", *arguments, text=text)

    def apply(self, *objects: Json) -> str:
        listing = {"apiVersion": "v1", "kind": "List", "items": objects}
        return self("apply", "-f", "-", text=json.dumps(listing))

    def get(self, *arguments: str) -> Json:
        return dict(json.loads(self("get", *arguments, "-o", "json")))

    def run(self, program: str, *arguments: str, text: str | None = None) -> str:
        # HELM_* would send helm to whichever cluster the user last worked on.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HELM_")}
        done = subprocess.run(
            [self._state.toolchain.bin / program, *arguments],
            env=inherited | self._state.environment(),
            input=text or "",
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
        if done.returncode:
            raise Outage("CommandFailed", f"{program} {' '.join(arguments)}: {done.stderr.strip()}")
        return done.stdout
