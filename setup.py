"""Packages `hmstunet` and `hmstunet_kernels`. csrc/build.py compiles the extension."""

import runpy
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        build = runpy.run_path("csrc/build.py")["build_extension"]
        build(Path(self.get_ext_fullpath(ext.name)), Path(self.build_temp))


setup(
    # `kernels` is a folder and no package, so that PyPI's `kernels` stays importable.
    packages=find_packages(include=["hmstunet", "hmstunet.*"]) + find_packages("kernels"),
    package_dir={"hmstunet": "hmstunet", "hmstunet_kernels": "kernels/hmstunet_kernels"},
    package_data={"": ["py.typed"], "hmstunet": ["weights/*"]},
    ext_modules=[Extension("hmstunet_kernels._native", [])] if sys.platform == "linux" else [],
    cmdclass={"build_ext": BuildWithNinja},
)
