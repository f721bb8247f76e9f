"""Drives CMake. The metadata is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import nanobind

        destination = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        configure = [
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dnanobind_DIR={nanobind.cmake_dir()}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={destination}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        source = str(Path(__file__).resolve().parent)
        subprocess.run(["cmake", "-GNinja", "-S", source, "-B", self.build_temp, *configure], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(
    # The import name `kernels` belongs to another package on PyPI. The folder has no __init__.py, or it would
    # hide that package from whatever runs in the checkout.
    package_dir={"stagebench": "stagebench", "stagebench_kernels": "kernels"},
    packages=[
        *find_packages(include=["stagebench", "stagebench.*"]),
        "stagebench_kernels",
        *(f"stagebench_kernels.{name}" for name in find_packages("kernels")),
    ],
    package_data={"": ["py.typed", "*.pyi", "*.json", "templates/*"]},
    ext_modules=[Extension("stagebench_kernels._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
