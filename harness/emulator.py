"""Builds the real csrc/ with a host compiler, its .cu files running on cuda_on_cpu/."""

import ctypes
import functools
import importlib.util
import os
import runpy
import subprocess
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[1]
RUNTIME = Path(__file__).with_name("cuda_on_cpu")
SANITIZERS = {
    "plain": [],
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"],
    "thread": ["-fsanitize=thread", "-g1"],
}


@functools.cache
def _build_script():
    return runpy.run_path(str(ROOT / "csrc" / "build.py"))


def build(sanitizer="plain", replacement=None):
    """The path of the built module. `replacement` is a changed copy of one .cu file, in a
    folder of the same name.
    """
    script, flags = _build_script(), SANITIZERS[sanitizer]
    unit = script["Unit"]
    compiler = [*script["CXX"], "-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden"]
    compiler += [f"-I{RUNTIME}", f"-I{ROOT / 'csrc'}"]
    if "fma" in Path("/proc/cpuinfo").read_text().split():
        compiler += ["-mfma", "-fexpensive-optimizations"]  # Fuses multiplies and adds, like nvcc.
    cuda_command = [*compiler, *flags, "-xc++"]
    units = script["cuda_units"](cuda_command)
    directory = ROOT / "build" / f"emulator-{sanitizer}"
    target = directory / "_native.so"
    if replacement:
        units = [u for u in units if u.source.parts[-2:] != replacement.parts[-2:]]
        units.append(unit("replacement", replacement, cuda_command))
        target = replacement.with_name("_native.so")
    runtime_flags = ["-DEMULATE_UNDER_TSAN"] if sanitizer == "thread" else flags
    units.append(unit("runtime", RUNTIME / "runtime.cpp", [*compiler, *runtime_flags]))
    units += script["host_units"](["-O1", *(flags if sanitizer == "address" else [])])
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        link = [*script["CXX"], "-shared", "-fopenmp", *flags]
        script["run_ninja"](units, link, target, directory)
    return target


@functools.cache
def extension():
    """The emulated module. HMSTUNET_TEST_EXTENSION names another build, such as a sanitized one."""
    path = os.environ.get("HMSTUNET_TEST_EXTENSION") or build()
    spec = importlib.util.spec_from_file_location("emulated._native", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def state():
    """The last launch's device and stream, and a bit for each device opened since last asked."""
    values = (ctypes.c_int64 * 3)()
    ctypes.CDLL(extension().__file__).emulator_state(values)
    return tuple(values)


def launches(*, only_counting):
    """The launches since the last call. With `only_counting`, later ones do not run."""
    return ctypes.CDLL(extension().__file__).emulator_launches(int(only_counting))


def environment(sanitizer, replacement=None):
    """The environment in which a Python process runs the ops on that build."""
    variables = {**os.environ, "HMSTUNET_TEST_EXTENSION": str(build(sanitizer, replacement))}
    variables["CUDA_VISIBLE_DEVICES"] = ""
    if sanitizer == "plain":
        return variables
    # The sanitizer must load first, and must find the C++ runtime that it intercepts.
    libraries = ["libasan.so" if sanitizer == "address" else "libtsan.so", "libstdc++.so"]
    command = _build_script()["CXX"]
    paths = [
        subprocess.check_output([*command, f"-print-file-name={name}"], text=True).strip()
        for name in libraries
    ]
    return variables | {
        "LD_PRELOAD": " ".join(paths),
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        # ThreadSanitizer cannot see OpenMP's barriers.
        **({"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} if sanitizer == "thread" else {}),
    }
