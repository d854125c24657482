import gc
import os
import resource
import statistics
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import results, shapes, tables, timing
from hmstunet.data.cache import cache_samples
from hmstunet.data.dataset import Sample
from hmstunet.data.images import Resize
from hmstunet.data.synthetic import draw_crowd
from hmstunet.errors import is_out_of_memory
from hmstunet_kernels import choices, graphs
from hmstunet_kernels.timing import interleaved, paired_ratios

SECONDS_A_ROW = 0.3 if shapes.ON_GPU else 1.5
THIS_RUN = []


def pytest_addoption(parser):
    parser.addoption("--shapes", choices=list(shapes.INPUTS), default="quick")
    parser.addoption("--results", type=Path, default=results.ROOT / ".benchmarks/results.jsonl")
    parser.addoption("--compile-only", action="store_true", help="Fill the compilers' caches.")


def pytest_generate_tests(metafunc):
    name = metafunc.config.getoption("shapes")
    for argument, values in (
        ("size", shapes.INPUTS[name]),
        ("crops", shapes.step_inputs(name)),
        ("dtype", shapes.dtypes(name)),
        ("passes", shapes.passes(name)),
    ):
        if argument in metafunc.fixturenames:
            metafunc.parametrize(argument, values, ids=_label, scope="module")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if shapes.ON_GPU:  # Compiling takes far longer than timing there, and a time limit may come.
        items.sort(key=lambda item: item.name.endswith(("compiled]", "flex]")))


def pytest_terminal_summary(terminalreporter):
    if THIS_RUN:
        terminalreporter.section("how many times as fast as each rival (median, and quartiles)")
        terminalreporter.write_line(tables.for_the_terminal(THIS_RUN))


def _label(value):
    return value if isinstance(value, int) else str(value).removeprefix("torch.")


@pytest.fixture(scope="session")
def results_file(request):
    if not shapes.ON_GPU:  # Then too large an allocation raises, and does not end the process.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_DATA, (int(0.8 * memory), resource.RLIM_INFINITY))
    path = request.config.getoption("results")
    if not request.config.getoption("compile_only"):
        results.append(path, results.describe_machine())
    return path


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
    choices.forget()
    torch.backends.cudnn.benchmark = True  # For all: contestants share cuDNN's cache of choices.
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def record(request, results_file):
    """Writes a row. The test's parameters say what it is of."""
    parameters = getattr(request.node, "callspec", None)
    names = {"size": "input", "crops": "input"}
    identity = {
        names.get(name, name): _label(value)
        for name, value in (parameters.params if parameters else {}).items()
        if names.get(name, name) in results.KEY
    }

    def write(op, **figures):
        row = {"op": op, **identity, **figures}
        results.append(results_file, row)
        THIS_RUN.append(row)

    return write


@pytest.fixture
def measure(request, record):
    """Times the call that `build` returns, once `check` has accepted its first result.

    With `ours`, which builds our own call, a rival is timed in turns with it. `moved` is the bytes
    that any implementation must read and write, and `notes` gives more figures. On a GPU a call is
    timed as the replay of a CUDA graph, unless `replay` is False.
    """
    parameters = getattr(request.node, "callspec", None)
    is_rival = parameters and parameters.params.get("rival", "fused") != "fused"

    def prepare(build, check, replay):
        start = time.perf_counter()
        call = build()
        first = call()
        timing.wait()
        figures = {"first_call_seconds": round(time.perf_counter() - start, 2)}
        check(first)
        del first
        if request.config.getoption("compile_only"):
            pytest.skip("compiled")
        _, figures["peak_bytes"] = timing.with_peak_bytes(lambda: call() is None)
        if shapes.ON_GPU and replay:
            figures["host_seconds"] = _rounded(timing.host_seconds(call))
            call = graphs.capture(call, timing.DEVICE)
        return call, figures

    def run(
        op, build, check, *, ours=None, moved=None, notes=dict, replay=True, rounds=5, **labels
    ):
        try:
            call, figures = prepare(build, check, replay)
            if shapes.ON_GPU:  # A CUDA graph allocates as it is captured, and never again.
                figures["reserved_bytes"] = torch.cuda.memory_reserved()
            contestants = {"this": call}
            if ours and is_rival:
                contestants["ours"], _ = prepare(ours, lambda first: None, replay)
            times = interleaved(contestants, timing.DEVICE, SECONDS_A_ROW, rounds)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            record(op, **labels, out_of_memory=True)
            pytest.skip("out of memory")
        seconds = statistics.median(times["this"])
        figures = figures | notes() | {"seconds": _rounded(seconds), "rounds": len(times["this"])}
        if "ours" in times:
            figures["ours_seconds"] = _rounded(statistics.median(times["ours"]))
            figures["ratios"] = [*map(_rounded, paired_ratios(times["this"], times["ours"]))]
        if moved:
            figures["share_of_copy"] = round(moved / seconds / timing.copy_bandwidth(), 3)
        record(op, **labels, **figures)

    return run


def _rounded(value):
    return float(f"{value:.4g}")


@pytest.fixture(scope="session")
def cached_photos(tmp_path_factory):
    """Makes a training cache of copies of one drawn crowd."""

    def make(size, heads, copies):
        folder = tmp_path_factory.mktemp("photos")
        image, points = draw_crowd(np.random.default_rng(0), size, heads)
        paths = [folder / f"{index}.jpg" for index in range(copies)]
        for path in paths:
            image.save(path)
        return cache_samples([Sample(path, size, points) for path in paths], Resize(), 64, folder)

    return make
