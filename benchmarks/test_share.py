"""How near the whole network comes to this CPU's best matrix-product rate, and to onnxruntime.

The share is the reference forward's FLOPs, or three times those in training, a second of a bare
`model(x)`, over the rate of the faster of `a @ w` and oneDNN's 1 x 1 convolution in the same round.
"""

import statistics

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import rivals
from benchmarks.calls import assert_same, random
from benchmarks.shapes import ON_GPU
from benchmarks.timing import DEVICE
from hmstunet import HMSTUNet
from hmstunet.checkpoint import load_model
from hmstunet.inference.export import export_onnx
from hmstunet_kernels.declaration import Images
from hmstunet_kernels.timing import interleaved, paired_ratios

pytestmark = pytest.mark.skipif(ON_GPU, reason="these measure the CPU")
CASES = [
    ("convnext_small", "both", Images(1, 512, 512)),
    ("convnext_small", "both", Images(2, 600, 424)),
    ("convnext_atto", "both", Images(8, 256, 256)),
    ("convnext_atto", "both", Images(2, 600, 424)),
    ("convnext_atto", "forward", Images(4, 256, 256)),
    ("convnext_atto", "forward", Images(1, 776, 1032)),
]


@pytest.mark.parametrize(("encoder", "direction", "images"), CASES, ids=str)
def test_share(request, record, encoder, direction, images):
    if request.config.getoption("shapes") == "quick" and images.height != images.width:
        pytest.skip("odd sizes are in the longer sets")
    training, x = direction == "both", random(*images, 3).permute(0, 3, 1, 2)
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        HMSTUNet(encoder, backend="reference").eval()(x.to("meta"))
    products = counter.get_total_flops() * (3 if training else 1) / rivals.PRODUCT_FLOPS
    model = HMSTUNet(encoder).train(training)

    def call():
        model.zero_grad()
        with torch.set_grad_enabled(training):
            density = model(x)
        return density.sum().backward() if training else density

    call()
    times = interleaved({"ours": call, **rivals.product_calls(DEVICE)}, DEVICE, 4, fewest_rounds=7)
    best = min(times["matmul"], times["convolution"], key=statistics.median)
    shares = [round(products * ratio, 3) for ratio in paired_ratios(best, times["ours"])]
    assert shares[0] > 0
    rate = round(rivals.PRODUCT_FLOPS / statistics.median(best) / 1e9)
    record("share", input=f"{encoder}, {images}", passes=direction, shares=shares, gflops=rate)


@pytest.fixture(scope="module")
def session(request, tmp_path_factory):
    if request.config.getoption("shapes") == "quick":
        pytest.skip("exporting takes a minute or two, so this is in the longer sets")
    onnxruntime = pytest.importorskip("onnxruntime")
    export_onnx(None, path := tmp_path_factory.mktemp("export") / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a run, as they do by default, but not into our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("rival", ["onnxruntime"])
@pytest.mark.parametrize("images", [Images(4, 256, 256), Images(1, 776, 1032)], ids=str)
def test_the_shipped_network(measure, session, images, rival):
    model, x = load_model(None)[0].eval(), random(*images, 3).permute(0, 3, 1, 2)
    ours, planes = torch.inference_mode()(lambda: [model(x)]), x.contiguous().numpy()

    def theirs():
        return [torch.from_numpy(session.run(None, {"image": planes})[0])]

    def check(density):
        assert_same([density[0] + 1e-3], [ours()[0] + 1e-3], 1e-3)  # It finds nobody in noise.

    measure("shipped", lambda: theirs, check, ours=lambda: ours, input=str(images), rounds=9)
