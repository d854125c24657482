"""A model for use elsewhere: ONNX, checked against PyTorch before the file appears, or fp16."""

import json
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from hmstunet.checkpoint import load_model, save_checkpoint
from hmstunet.console import log
from hmstunet.errors import HMSTUNetError, InputError
from hmstunet.extras import install_command
from hmstunet.files import replacing
from hmstunet.model import STRIDE, HMSTUNet
from hmstunet.outputs import Outputs

OPSET = 18
_TRACED_SHAPE = (2, 3, 136, 200)
_CHECKED_SHAPES = ((1, 3, 256, 320), (3, 3, 75, 29))
_TOLERANCE = 1e-3  # of the map's largest value


def export_half(weights: Path | None, out: Path) -> None:
    """Write a checkpoint of half the size, with no training state. It loads into fp32."""
    if out.exists():
        raise InputError(
            f"{out}: already exists, and a checkpoint is never replaced; choose another name"
        )
    model, header = load_model(weights)
    save_checkpoint(out, model.half(), header)


def export_onnx(weights: Path | None, out: Path) -> float:
    """Write `image [B, 3, H, W] -> density [B, 1, h, w]`. Returns the largest relative error."""
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out}: the name must end in .onnx, or in .safetensors for fp16 weights")
    Outputs(filter(None, [weights])).require(out)
    if sys.version_info >= (3, 15) and not find_spec("onnxruntime"):
        raise InputError(
            "export checks its result with onnxruntime, which has no build for Python 3.15 yet; "
            "export under Python 3.14"
        )
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError(f"export needs ONNX's packages: {install_command('export')}")
    from onnxscript import optimizer

    model, header = load_model(weights, "reference")
    model.eval()
    log.info("tracing the model, which takes a minute or two")
    with _quiet_exporter():
        program = torch.onnx.export(
            model,
            (torch.zeros(_TRACED_SHAPE),),
            input_names=["image"],
            output_names=["density"],
            dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
            optimize=False,  # its rewrites take longer than the export, and runtimes have their own
        )
    assert program is not None
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    counting = {"tile": header.tile, "stride": STRIDE, **asdict(header.resize)}
    proto.metadata_props.add(key="hmstunet", value=json.dumps(counting))
    content = proto.SerializeToString()

    error = _largest_error(content, model)
    if not error <= _TOLERANCE:
        raise HMSTUNetError(f"{out}: not written: onnxruntime differs from PyTorch by {error:.1e}")
    with replacing(out) as partial:
        partial.write_bytes(content)
    return error


def _largest_error(content: bytes, model: HMSTUNet) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    errors = []
    for shape in _CHECKED_SHAPES:
        image = np.random.default_rng(0).standard_normal(shape, np.float32)
        with torch.inference_mode():
            expected = model(torch.from_numpy(image)).numpy()
        [actual] = session.run(None, {"image": image})
        difference = np.abs(actual - expected).max() if actual.shape == expected.shape else np.inf
        errors.append(difference / max(expected.max(), 1e-2))
    return float(np.max(errors))


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter warns of its own internals. What matters is checked on its result."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
