import pytest
import torch

from hmstunet_kernels.declaration import Problem
from hmstunet_kernels.pointwise.declaration import POINTWISE, Shape
from hmstunet_kernels.tuning.sample import Sample
from tests.support.accuracy import assert_same_bits

SHAPES = {
    "parts": Shape(2, 33, 35, 40, 50),
    "parts of each sample": Shape(2, 33, 35, 17, 9, per_sample=True),
    "slabs and blocks": Shape(1, 9, 31, 300, 410),
    "deep": Shape(1, 5, 5, 1100, 70),
    "a deep gradient": Shape(4, 4, 4, 384, 1152),
    "single channels": Shape(2, 30, 30, 1, 1),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_accuracy_and_the_same_bits_on_any_threads(cpu, thread_count, shape):
    sample, results = Sample(Problem(POINTWISE, shape, torch.float32, cpu.device)), []
    assert sample.check("simd")[1] is None
    for threads in (1, 3):
        thread_count(threads)
        results.append(sample.run("simd"))
    assert_same_bits(*results)


def test_empty_batch(cpu):
    out, *grads = Sample(Problem(POINTWISE, Shape(0, 2, 2, 3, 4), torch.float32, cpu.device)).run(
        "simd"
    )
    assert out.shape == (0, 2, 2, 4) and not any(grad.any() for grad in grads)
