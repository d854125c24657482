"""Builds the extension with ninja. setup.py calls this, as do the tests' instrumented builds."""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import ninja
import pybind11

CSRC = Path(__file__).resolve().parent
OLDEST_CUDA = (12, 0)
# A family's first member: its machine code runs on the later ones.
ARCHITECTURES = (80, 90, 100, 110, 120)
# Every *simd.cpp is compiled for each of these, and common/cpu.h picks one at run time.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mfma", *(f"-mavx512{part}" for part in ("f", "vl", "bw", "dq"))]

CXX = shlex.split(os.environ.get("CXX", "c++"))
HOST_FLAGS = ["-std=c++20", f"-I{CSRC}", "-O3", "-fPIC", "-fvisibility=hidden", "-fopenmp", "-Wall"]
HOST_FLAGS += ["-ffp-contract=fast"]  # Multiplies fuse with adds, whatever the compiler's default.


@dataclass(frozen=True)
class Unit:
    """One object file: `command` is the compiler and its flags."""

    name: str
    source: Path
    command: Sequence[str]


def find_nvcc() -> Path:
    """CUDA_HOME's nvcc, else a recent one on PATH, else the one in NVIDIA's wheels."""
    oldest = ".".join(map(str, OLDEST_CUDA))
    if home := os.environ.get("CUDA_HOME"):
        nvcc = Path(home, "bin", "nvcc")
        if nvcc.exists():  # Images with only the runtime set CUDA_HOME too.
            if _version(nvcc) < OLDEST_CUDA:
                raise RuntimeError(f"{nvcc} is older than CUDA {oldest}; change or unset CUDA_HOME")
            return nvcc
    if (on_path := shutil.which("nvcc")) and _version(Path(on_path)) >= OLDEST_CUDA:
        return Path(on_path)
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        if (nvcc := Path(root, "cu13", "bin", "nvcc")).exists():
            return nvcc
    raise RuntimeError(
        f"no nvcc of CUDA {oldest} or later: set CUDA_HOME, or install with pip's build isolation"
    )


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _version(nvcc: Path) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"release (\d+)\.(\d+)", _output(nvcc, "--version"))[0]))


def gencode_flags(nvcc: Path) -> list[str]:
    """Machine code for each family and PTX for the last, or what TORCH_CUDA_ARCH_LIST names."""
    if entries := os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        targets = []
        for entry in entries:
            match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
            if not match:
                raise RuntimeError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write it as 8.0;9.0+PTX")
            if int(match[1]) >= 8:  # Older GPUs take the reference.
                targets.append((match[1] + match[2], bool(match[3])))
        targets = targets or [("80", True)]
    else:
        known = _output(nvcc, "--list-gpu-arch").split()
        names = [str(arch) for arch in ARCHITECTURES if f"compute_{arch}" in known]
        targets = [(name, name == names[-1]) for name in names]
    return [
        f"-gencode=arch=compute_{name},code="
        + (f"[sm_{name},compute_{name}]" if ptx else f"sm_{name}")
        for name, ptx in targets
    ]


def _name(source: Path) -> str:
    return f"{source.parent.name}_{source.stem}"


def host_units(flags: Sequence[str] = ()) -> list[Unit]:
    """The bindings and the CPU kernels."""
    command = [*CXX, *HOST_FLAGS, *flags]
    units = []
    for source in sorted(CSRC.rglob("*.cpp")):
        if source.stem.endswith("simd"):
            units += [
                Unit(f"{_name(source)}_{isa}", source, [*command, f"-DSIMD_ISA={isa}", *isa_flags])
                for isa, isa_flags in INSTRUCTION_SETS.items()
            ]
        elif source.stem == "bindings":
            includes = [pybind11.get_include(), sysconfig.get_path("include")]
            units.append(Unit("bindings", source, [*command, *(f"-isystem{i}" for i in includes)]))
        else:
            units.append(Unit(_name(source), source, command))
    return units


def cuda_units(command: Sequence[str]) -> list[Unit]:
    return [Unit(f"{_name(source)}_cu", source, command) for source in sorted(CSRC.rglob("*.cu"))]


def nvcc_command(nvcc: Path) -> list[str]:
    threads = "--threads=" + os.environ.get("MAX_JOBS", "0")  # An architecture on each.
    flags = ["-std=c++17", f"-I{CSRC}", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    return [str(nvcc), threads, *flags]


def build_extension(target: Path, directory: Path) -> None:
    """Build the real extension. nvcc links it, because it knows where its static runtime is."""
    nvcc = find_nvcc()
    print(f"building the CUDA kernels with {nvcc}", flush=True)
    units = cuda_units([*nvcc_command(nvcc), *gencode_flags(nvcc)]) + host_units()
    wheel_libraries = nvcc.parents[1] / "lib"  # The wheels' nvcc looks in lib64.
    link = [str(nvcc), "-shared", "-cudart=static", f"-L{wheel_libraries}", "-Xcompiler=-fopenmp"]
    # Hiding the runtime's symbols keeps them apart from those of torch's own copy.
    run_ninja(units, [*link, "-Xlinker=--exclude-libs=ALL"], target, directory)


def run_ninja(units: Sequence[Unit], link: Sequence[str], target: Path, directory: Path) -> None:
    """Compile what has changed, in parallel, and link it into `target`."""

    def path(file: Path) -> str:
        return re.sub(r"([$ :])", r"$\1", str(file))

    def words(command: Sequence[str]) -> str:
        return shlex.join(command).replace("$", "$$")

    lines = [
        "rule compile\n  command = $tool -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc\n  description = $out",
        f"rule link\n  command = {words(link)} $in -o $out\n  description = $out",
    ]
    for unit in units:
        lines += [f"build {unit.name}.o: compile {path(unit.source)}"]
        lines += [f"  tool = {words(unit.command)}"]
    objects = " ".join(f"{unit.name}.o" for unit in units)
    lines += [f"build {path(target.resolve())}: link {objects}", ""]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "build.ninja").write_text("\n".join(lines))
    jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
    program = shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja")
    subprocess.run([program, *jobs], cwd=directory, check=True, stdout=2)  # Progress is no result.
