"""What goes into the package, and how its build finds a compiler."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.manual import ROOT

build = runpy.run_path(str(ROOT / "csrc/build.py"))


def test_the_source_archive_holds_what_a_build_reads(tmp_path):
    source = tmp_path / "source"
    junk = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "__pycache__")
    for name in ("csrc", "hmstunet", "kernels"):
        shutil.copytree(ROOT / name, source / name, ignore=junk)
    wanted = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "setup.py", "-q", "sdist", "--formats=zip", "-d", tmp_path]
    subprocess.run(command, cwd=source, check=True)
    [archive] = tmp_path.glob("*.zip")
    assert wanted <= {name.partition("/")[2] for name in zipfile.ZipFile(archive).namelist()}


def test_the_kernels_stand_alone(tmp_path):
    code = "import hmstunet_kernels, json, sys; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    assert not {"hmstunet", "timm", "kernels"} & set(modules)


def test_the_extension_links_neither_torch_nor_cuda():
    from hmstunet_kernels import native

    libraries = subprocess.check_output(["ldd", native.extension().__file__], text=True)
    names = [line.split()[0] for line in libraries.splitlines()]
    assert not [name for name in names if any(part in name for part in ("torch", "c10", "cuda"))]


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Makes a toolkit whose nvcc only tells its version. No other can be found."""
    monkeypatch.setenv("PATH", str(tmp_path / "on-path/bin"))
    monkeypatch.delenv("CUDA_HOME", raising=False)

    def make(name, version):
        nvcc = tmp_path / name / "bin/nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V0'\n")
        nvcc.chmod(0o755)
        return nvcc

    return make


def test_which_nvcc_builds(toolkit, monkeypatch):
    on_path, home = toolkit("on-path", "12.4"), toolkit("home", "12.1")
    assert build["find_nvcc"]() == on_path
    monkeypatch.setenv("CUDA_HOME", os.fspath(home.parents[1]))
    assert build["find_nvcc"]() == home
    monkeypatch.setenv("CUDA_HOME", os.fspath(toolkit("old", "11.8").parents[1]))
    with pytest.raises(RuntimeError, match="older than CUDA 12"):
        build["find_nvcc"]()


def test_the_architecture_list_is_honoured(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5;8.6 9.0+PTX")
    assert build["gencode_flags"](None) == [
        "-gencode=arch=compute_86,code=sm_86",
        "-gencode=arch=compute_90,code=[sm_90,compute_90]",
    ]
