import torch

from hmstunet.inference.replay import Replayed
from hmstunet_kernels.graphs import CaptureError


def counted(model, capture):
    captures = []
    return Replayed(model, lambda run, _: captures.append(1) or capture(run)), captures


@torch.no_grad()
def test_a_shape_that_keeps_coming_is_replayed_until_the_weights_move():
    def capture(run):
        out = run()
        return lambda: out.copy_(run())

    model = torch.nn.Linear(3, 2)
    replayed, captures = counted(model, capture)
    inputs = torch.randn(20, 4, 3)
    torch.testing.assert_close([replayed(x) for x in inputs], [model(x) for x in inputs])
    assert len(captures) == 1 and replayed.graphs
    model.weight.data = torch.ones(2, 3)
    torch.testing.assert_close(replayed(inputs[0]), model(inputs[0]))
    assert not replayed.graphs


@torch.no_grad()
def test_a_graph_that_fails_or_is_wrong_is_not_used():
    def fails(_run):
        raise CaptureError("not permitted")

    model, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    for capture in (fails, lambda run: lambda: 0 * run()):
        replayed, captures = counted(model, capture)
        torch.testing.assert_close([replayed(x) for _ in range(20)], [model(x)] * 20)
        assert len(captures) == 1
