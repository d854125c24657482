import pytest
import torch

from hmstunet import CrowdCounter
from hmstunet.checkpoint import Header, save_checkpoint
from hmstunet.data.images import Resize
from hmstunet.inference import export
from tests import manual
from tests.toys import lively_model, save_photo

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


@pytest.mark.parametrize(
    ("blocks", "resize"),
    [
        ({"mdca_kernel_size": 1}, Resize()),
        ({"mdca_kernel_size": 3, "msvit_strides": ()}, Resize(60, 90, 400)),
    ],
    ids=["1x1", "3x3"],
)
def test_the_manuals_lines_give_predicts_count(cli, tmp_path, monkeypatch, blocks, resize):
    monkeypatch.chdir(tmp_path)
    model, weights = lively_model(**blocks), tmp_path / "run/best.safetensors"
    save_checkpoint(weights, model, Header(model.config, 64, resize))
    [command] = [command for command in manual.commands("inference") if command[0] == "export"]
    cli(*command).succeeded()

    exported = onnx.load("model.onnx")
    onnx.checker.check_model(exported)
    assert {node.domain for node in exported.graph.node} == {""} and not exported.functions
    shape = exported.graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in shape] == ["batch", 3, "height", "width"]
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()

    counter = CrowdCounter.load(weights, device="cpu")
    for size in [(150, 100), (9, 5), (70, 203)]:
        save_photo(tmp_path / "photo.jpg", size)
        exec(manual.blocks("inference", "python")[1], names := {})
        assert names["count"] == pytest.approx(counter("photo.jpg").count, rel=1e-4)


def test_an_export_that_differs_is_not_written(cli, weights, tmp_path, monkeypatch):
    class WrongWhenExported(torch.nn.Module):
        def forward(self, image):
            return image[:, :1, ::8, ::8] + torch.compiler.is_exporting()

    header = Header(lively_model().config, 64)
    monkeypatch.setattr(export, "load_model", lambda *_: (WrongWhenExported(), header))
    outcome = cli("export", "--weights", weights, "--out", tmp_path / "a.onnx")
    assert outcome.failed_with("a.onnx: not written") and not list(tmp_path.iterdir())
