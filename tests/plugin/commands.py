"""Runs a command in this process, which saves each call the second that imports take."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass
from unittest import mock

from triton_lora.cli import main


@dataclass(frozen=True)
class Done:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run(*words, stdin=""):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
    with (
        mock.patch.object(sys, "argv", ["triton-lora", *map(str, words)]),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()))),
        mock.patch.object(main, "trim_start_and_exit"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main.main()
        except SystemExit as exit:
            code = exit.code
    return Done(code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
