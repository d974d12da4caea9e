"""What `triton-lora build` and `export` share: options, and how a build starts and fails."""

import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from pydantic import ValidationError

from triton_lora.api.model import Model
from triton_lora.api.recipe import Backend, Precision, Task
from triton_lora.cli.process import cleaning_up_when_terminated
from triton_lora.errors import Outage, Refusal

if TYPE_CHECKING:
    from triton_lora.export.contents import Contents

LLM_PANEL = "For tensorrt-llm"
_STAND_IN = "TRITON_LORA_LLM_STAND_IN"
_OPTIONS = {"max_rank": "max_lora_rank", "host_memory": "lora_cache_memory"}
_OPTIONS |= {"target_modules": "lora_module"}

BackendOption = Annotated[Backend, typer.Option(help="The Triton backend to build for.")]
TaskOption = Annotated[
    Task | None, typer.Option(help="What the model does.", show_default="detected")
]
PrecisionOption = Annotated[
    Precision | None,
    typer.Option(
        help="Of weights and arithmetic.",
        show_default="fp32, or for tensorrt-llm the base's 16-bit type",
    ),
]
MaxBatchSize = Annotated[int, typer.Option(help="The largest batch in a request.")]
MaxSequenceLength = Annotated[
    int | None, typer.Option(help="The most tokens in a text.", show_default="from the base")
]
NoTextPairs = Annotated[
    bool, typer.Option("--no-text-pairs", help="Keep the tokens after a separator in segment 0.")
]
MaxImageSize = Annotated[
    int | None,
    typer.Option(help="A UNet's longest side, in pixels.", show_default="from the base"),
]
MountPath = Annotated[
    str | None,
    typer.Option(help="Where Triton will see the repository.", show_default="where it is written"),
]
Llmapi = Annotated[
    bool,
    typer.Option(
        "--llmapi",
        help="Serve the merged checkpoint, for releases without engines.",
        rich_help_panel=LLM_PANEL,
    ),
]

_Settings = TypeVar("_Settings", bound=Model)


def settings(kind: type[_Settings], **values: Any) -> _Settings:
    """Returns the settings of the options that were given. An error names the option."""
    try:
        return kind(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        field = re.sub("[A-Z]", r"_\g<0>", str(first["loc"][0])).lower()
        option = _OPTIONS.get(field, field).replace("_", "-")
        raise Refusal("InvalidOptions", f"--{option}: {first['msg']}.") from error


def uses_stand_in() -> bool:
    return os.environ.get(_STAND_IN) == "1"


@contextmanager
def building(contents: "Contents") -> Iterator[None]:
    """Surrounds a build: cleans up if it is terminated, and names the cause if it fails."""
    if contents.target.runtime == "stand-in":
        report("note: This is built with the stand-in toolchain. Only the sandbox can serve it.")
    try:
        # Scripts know a terminated build by the status of Ctrl-C.
        with cleaning_up_when_terminated(128 + signal.SIGINT):
            yield
    except ModuleNotFoundError as error:
        raise Refusal(
            "MissingLibrary",
            f"This build needs {error.name}. Run: pip install 'triton-lora-operator[build]'",
        ) from error
    except OSError as error:
        raise Outage("DiskError", f"The model could not be written: {error}") from error


def report(message: str) -> None:
    typer.echo(message, err=True)
