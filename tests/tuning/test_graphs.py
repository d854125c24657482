"""Capturing, with stand-ins for torch.cuda."""

import contextlib
from unittest import mock

import pytest
import torch

from hmstunet_kernels import graphs


@pytest.mark.parametrize(
    ("cause", "raised"),
    [
        (RuntimeError("operation not permitted when stream is capturing"), graphs.CaptureError),
        (torch.OutOfMemoryError("CUDA out of memory"), torch.OutOfMemoryError),
    ],
)
def test_a_failed_capture_reports_its_cause(monkeypatch, cause, raised):
    @contextlib.contextmanager
    def ruined_capture(*_, **__):
        try:
            yield
        finally:
            raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(torch.cuda, "graph", ruined_capture)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    with pytest.raises(raised, match=str(cause)):
        graphs._record(mock.Mock(side_effect=cause), None)
