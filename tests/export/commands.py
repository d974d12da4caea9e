from typer.testing import CliRunner

from triton_lora.cli.main import app
from triton_lora.export.repository import Export


def run(command, *options, backend="tensorrt-llm", **named):
    words = [f"--{name.replace('_', '-')}={value}" for name, value in named.items()]
    return CliRunner().invoke(app, [command, f"--backend={backend}", *words, *options])


def export(base, adapters, out, *options, **named):
    pairs = [f"--adapter={name}={adapter}" for name, adapter in adapters.items()]
    return run("export", *pairs, *options, base=base, out=out, **named)


def exported(base, adapters, out, *options, **named) -> Export:
    result = export(base, adapters, out, *options, **named)
    assert result.exit_code == 0, (result.exception, result.stderr)
    return Export.from_bytes((out / "export.json").read_bytes(), "export.json")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
