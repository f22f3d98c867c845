"""Builds the native module with CMake and ninja. The rest of the package is described in pyproject.toml.

UOTA_CUDA=on fails where nvcc is missing, and UOTA_CUDA=off leaves the CUDA kernels out.
UOTA_CUDA_ARCHITECTURES is a list for CMake, such as "80-real;90-real;100".
"""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        cuda = os.environ.get("UOTA_CUDA", "auto")
        if cuda not in ("auto", "on", "off"):
            raise SystemExit(f"UOTA_CUDA must be auto, on or off, not {cuda!r}.")
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(extension.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "UOTA_CUDA": cuda,
        }
        if architectures := os.environ.get("UOTA_CUDA_ARCHITECTURES"):
            options["UOTA_CUDA_ARCHITECTURES"] = architectures
        defines = [f"-D{name}={value}" for name, value in options.items()]
        # --fresh: an isolated build's tools are gone by the next build, and CMake would remember their paths.
        source = Path(__file__).resolve().parent
        subprocess.run(["cmake", "--fresh", "-G", "Ninja", "-S", source, "-B", self.build_temp, *defines], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(ext_modules=[Extension("uota_fast.ops._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
