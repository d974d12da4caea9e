import numpy as np
import onnx_ir as ir
import pytest

from triton_lora.builder.onnx.evaluation import Evaluator
from triton_lora.builder.probes.rounding import add_rounding

CHAIN = """
<ir_version: 10, opset_import: ["" : 18]>
chain (float[64] x, float[64] mask, float[64] weight) => (float[64] y)
<float[64] scaled, float[64] squared, float[64] masked>
{
    scaled = Mul(x, weight)
    squared = Mul(scaled, scaled)
    masked = Add(squared, mask)
    y = Neg(masked)
}
"""


@pytest.fixture
def run(tmp_path):
    model = ir.from_onnx_text(CHAIN)
    add_rounding(model, ["weight"], "fp16")
    ir.save(model, tmp_path / "model.onnx")
    evaluator = Evaluator(tmp_path / "model.onnx")
    return lambda x, mask, weight: evaluator.run({"x": x, "mask": mask}, {"weight": weight})["y"]


def half(values):
    return values.astype(np.float16).astype(np.float32)


def test_the_weight_and_every_step_after_it_are_rounded(run):
    x, mask, weight = np.random.default_rng(0).uniform(1, 2, (3, 64)).astype(np.float32)
    expected = -half(half(half(x * half(weight)) ** 2) + mask)
    np.testing.assert_array_equal(run(x, mask, weight), expected)


def test_masks_and_large_squares_stay_finite(run):
    ones = np.ones(64, np.float32)
    assert np.isfinite(run(30_000 * ones, 0 * ones, ones)).all()
    assert np.isfinite(run(ones, np.finfo(np.float32).min * ones, ones)).all()
