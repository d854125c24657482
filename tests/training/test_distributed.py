"""Two gloo processes under torchrun, against one process."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch

from hmstunet import devices
from hmstunet.checkpoint import load_state
from tests.toys import TINY_FLAGS
from tests.training.runs import metrics, record


def test_two_processes_take_one_processs_step(cli, crowds, tmp_path):
    flags = [
        *TINY_FLAGS,
        "--batch-size",
        "4",
        "--max-steps",
        "1",
        "--freeze-bn",
        "--test",
        "--json",
    ]
    one, two = tmp_path / "one", tmp_path / "two"
    score = cli("train", crowds, *flags, "--clip", "0", "--out", one).succeeded().json

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = ["-m", "hmstunet", "train", crowds, *flags, "--clip", "0", "--accumulate", "2"]
    result = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", *command, "--out", two],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert record(two)["resolved"]["processes"] == 2

    def gradient(run):  # after one step, Adam's first moment is a tenth of the gradient
        state = load_state(run / "last.safetensors")
        return torch.cat(
            [state[name].flatten() for name in sorted(state) if name.endswith("/exp_avg")]
        )

    assert (gradient(two) - gradient(one)).norm() <= 1e-4 * gradient(one).norm()
    # Three photos over two processes: padding the shards would count one twice.
    [line] = metrics(two)
    assert line == pytest.approx(metrics(one)[0], rel=1e-4)
    assert json.loads(result.stdout) == pytest.approx(score, rel=1e-4)
    assert len(list((two / "tensorboard").iterdir())) == 1


def test_a_rank_that_fails_does_not_wait_for_the_others(monkeypatch):
    group = mock.Mock(**{"get_rank.return_value": 0, "get_world_size.return_value": 2})
    monkeypatch.setattr(devices, "dist", group)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(MemoryError), devices.join_world(torch.device("cpu")):
        raise MemoryError
    group.destroy_process_group.assert_not_called()
    with devices.join_world(torch.device("cpu")):
        pass
    group.destroy_process_group.assert_called_once()
