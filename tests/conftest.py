import functools
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.is_available() and sys.platform == "linux":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
    from harness import interpreter

    interpreter.install()

from hmstunet_kernels import choices
from tests.support.targets import Target

# On a GPU each new case compiles a kernel, so fewer are drawn.
EXAMPLES = int(os.environ.get("HMSTUNET_TEST_EXAMPLES", 8 if torch.cuda.is_available() else 25))
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # Shrinking an emulated launch takes minutes.
    max_examples=EXAMPLES,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded_and_exact():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    choices.forget()


@pytest.fixture(autouse=True)
def _own_cache_folder(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(params=["cpu", "gpu"])
def target(request):
    """Each family of kernels in turn."""
    with Target(request.param).activate() as active:
        yield active


@pytest.fixture
def gpu():
    """The GPU kernels: on the device if there is one, else through the harness."""
    with Target("gpu").activate() as active:
        yield active


@pytest.fixture
def cpu():
    with Target("cpu").activate() as active:
        yield active


@pytest.fixture
def thread_count():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def compile_once():
    """`torch.compile` with one whole graph for every size: a second compilation raises."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield functools.partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")
