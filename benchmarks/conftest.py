import gc
import math
import os
import resource
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import results, shapes, timing
from hmstunet.data.cache import cache_samples
from hmstunet.data.dataset import Sample
from hmstunet.data.images import Resize
from hmstunet.data.synthetic import draw_crowd
from hmstunet.errors import is_out_of_memory

SECONDS_A_ROW = 0.3 if shapes.ON_GPU else 1.0


def pytest_addoption(parser):
    parser.addoption("--shapes", choices=list(shapes.INPUTS), default="quick")
    parser.addoption("--results", type=Path, default=results.ROOT / ".benchmarks/results.jsonl")


def pytest_generate_tests(metafunc):
    name = metafunc.config.getoption("shapes")
    for argument, values in (
        ("size", shapes.INPUTS[name]),
        ("crops", shapes.step_inputs(name)),
        ("dtype", shapes.dtypes(name)),
    ):
        if argument in metafunc.fixturenames:
            metafunc.parametrize(argument, values, ids=_label, scope="module")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if shapes.ON_GPU:  # Compiling takes far longer than timing there, and a time limit may come.
        items.sort(key=lambda item: item.name.endswith(("compiled]", "flex]")))
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=timing.clock))


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["hmstunet"] = results.describe_machine()


def _label(value):
    return value if isinstance(value, int) else str(value).removeprefix("torch.")


@pytest.fixture(scope="session")
def results_file(request):
    if not shapes.ON_GPU:  # Then too large an allocation raises, and does not end the process.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_DATA, (int(0.8 * memory), resource.RLIM_INFINITY))
    path = request.config.getoption("results")
    results.append(path, results.describe_machine())
    return path


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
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
        return row

    return write


@pytest.fixture
def measure(benchmark, record):
    """Times the call that `build` returns, once `check` has accepted its first result.

    `moved` is the bytes that any implementation must read and write. `notes` gives more figures.
    """

    def run(op, build, check, *, moved=None, notes=dict, **labels):
        try:
            start = time.perf_counter()
            call = build()
            first = call()
            timing.clock()
            figures = {"first_call_seconds": round(time.perf_counter() - start, 2)}
            check(first)
            del first
            warm, figures["peak_bytes"] = timing.with_peak_bytes(lambda: timing.seconds_of(call))
            rounds = min(max(math.ceil(SECONDS_A_ROW / warm), 3 if warm < 8 else 1), 100)
            benchmark.pedantic(call, setup=timing.empty_the_l2, rounds=rounds)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            record(op, **labels, out_of_memory=True)
            pytest.skip("out of memory")
        if benchmark.stats:
            seconds = benchmark.stats["median"]
            figures |= {"seconds": float(f"{seconds:.4g}"), "rounds": rounds, **notes()}
            if moved:
                figures["share_of_copy"] = round(moved / seconds / timing.copy_bandwidth(), 3)
            row = record(op, **labels, **figures)
            benchmark.extra_info.update(row)
            benchmark.group = " ".join(str(row[key]) for key in results.KEY[:-1] if key in row)

    return run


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
