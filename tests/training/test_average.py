import torch

from hmstunet.checkpoint import load_model, load_state
from hmstunet.training.average import WeightAverage
from tests.toys import tiny_model
from tests.training.runs import FLAGS


def test_it_averages_weights_and_statistics():
    model = tiny_model()
    average, norm = WeightAverage(model, 0.75), model.decoder.merges[0][1]
    norm.running_mean.fill_(4), norm.bias.data.fill_(8)
    average.update(step=1000)
    averaged = average.model.decoder.merges[0][1]
    assert (averaged.running_mean == 1).all() and (averaged.bias == 2).all()


def test_the_best_checkpoint_is_the_average_and_the_last_is_not(cli, crowds, tmp_path):
    flags = ["--average", "0.9", "--validate-on", "nothing"]
    cli("train", crowds, *FLAGS, *flags, "--out", tmp_path).succeeded()
    best, last = (load_model(tmp_path / f"{name}.safetensors")[0] for name in ("best", "last"))
    saved = load_state(tmp_path / "last.safetensors")["average/head.conv.weight"]
    assert torch.equal(best.head.conv.weight, saved)
    assert not torch.equal(last.head.conv.weight, saved)
