"""Runtime adapters on onnxruntime, as `export` and `build` write them, on real Triton."""

import numpy as np
import pytest

from tests.builder.conftest import builds  # noqa: F401
from tests.export.commands import contents, exported, run
from tests.llm.server import as_input, triton_server


def kinds(repository):
    return sorted(path.name.split("-")[2] for path in repository.glob("triton-lora-*"))


@pytest.mark.slow
@pytest.mark.release
def test_a_further_build_leaves_the_engine_alone_and_a_replaced_one_leaves_nothing(
    builds,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    trained = {name: builds.train("text-classification", r=r) for name, r in (("a", 2), ("b", 3))}
    base, out, options = trained["a"].base, tmp_path / "models", {"backend": "onnxruntime"}
    export = exported(
        base, dict.fromkeys("ab", trained["a"].adapter), out, "--mode=Runtime", **options
    )
    engine = out / export.adapters["a"].engine
    before = (engine.stat().st_ino, contents(engine))

    named = {"base": base, "out": out, "name": "b", "adapter": trained["b"].adapter}
    assert run("build", "--mode=Runtime", "--force", **named, **options).exit_code == 0

    assert (engine.stat().st_ino, contents(engine)) == before
    assert kinds(out) == ["engine", "factors", "factors", "head", "head"]
    with triton_server(None, export.flags) as server:
        for name, each in trained.items():
            answer = server.client.infer(name, [as_input(*e) for e in each.sample.inputs.items()])
            np.testing.assert_allclose(
                answer.as_numpy("logits"), each.sample.outputs["logits"], atol=1e-5
            )
    for name in trained:
        assert run("build", "--force", **named | {"name": name}, **options).exit_code == 0
    assert kinds(out) == []
