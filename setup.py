"""Builds the native modules with ninja. They include no torch header, so the build does not require torch.

Environment variables:
    CPSEG_CUDA=0                   Skips the CUDA kernels, which are otherwise built if nvcc is on PATH.
    TORCH_CUDA_ARCH_LIST=8.6+PTX   Selects the GPU architectures.
    CPSEG_MODULES=_cpu_avx512,...  Builds only the listed modules.
    CPSEG_SANITIZE=1               Builds the host code with AddressSanitizer and UBSan.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from ninja import Writer
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

INCLUDE_FLAGS = ["-Icsrc", "-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]

# Contraction into fused multiply-adds would change the fill rule's rounding.
CXX_FLAGS = shlex.split(
    "-std=c++17 -O3 -DNDEBUG -fPIC -fopenmp -fvisibility=hidden -Wall "
    "-ffp-contract=off -fno-math-errno -fno-trapping-math"
)
NVCC_FLAGS = shlex.split("-std=c++17 -O3 -Icsrc -fmad=false -Xcompiler=-fPIC,-fvisibility=hidden")
LINK_FLAGS = []
if os.environ.get("CPSEG_SANITIZE") == "1":
    LINK_FLAGS = ["-fsanitize=address,undefined,float-cast-overflow"]
    CXX_FLAGS += [*LINK_FLAGS, "-fno-sanitize-recover=all", "-O1", "-g1", "-fno-omit-frame-pointer"]

# The CPU kernels are built once for each instruction set; cpseg_fast/_native.py selects one at run time.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-march=x86-64-v3"]
    INSTRUCTION_SETS["avx512"] = ["-march=x86-64-v4", "-mprefer-vector-width=512"]

CUDA_MODULE = "cpseg_fast._cuda"
DISABLE_CUDA_HINT = """To install without the CUDA kernels, set CPSEG_CUDA=0:
    CPSEG_CUDA=0 pip install .
All ops then use the Triton backend on a GPU."""


def find_sources(*patterns: str) -> list[str]:
    return [str(path) for pattern in patterns for path in sorted(Path().glob(pattern))]


def make_cpu_extension(instruction_set: str, flags: list[str]) -> Extension:
    return Extension(
        f"cpseg_fast._cpu_{instruction_set}",
        find_sources("csrc/python/cpu_module.cpp", "csrc/python/coco.cpp", "csrc/cpu/**/*.cpp"),
        extra_compile_args=flags,
        extra_link_args=["-fopenmp"],
    )


def make_cuda_extension() -> Extension:
    return Extension(CUDA_MODULE, find_sources("csrc/python/cuda_module.cpp", "csrc/cuda/**/*.cu"))


def make_emulated_cuda_extension() -> Extension:
    """Test-only module: the CUDA sources, compiled for the host against an emulated CUDA runtime."""
    emulation_directory = "tests/gpu/emulation"
    return Extension(
        "cpseg_fast._cuda_emulated",
        [*make_cuda_extension().sources, f"{emulation_directory}/scheduler.cpp"],
        extra_compile_args=[
            f"-I{emulation_directory}",
            "-Wno-unknown-pragmas",
            "-fdata-sections",
            "-fcf-protection=none",
        ],
        extra_link_args=[f"-Wl,-T,{emulation_directory}/shared_memory.ld"],
    )


def get_gencode_flags() -> list[str]:
    flags = []
    for entry in (os.environ.get("TORCH_CUDA_ARCH_LIST") or "7.5 8.0 9.0+PTX").replace(";", " ").split():
        if not (match := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)):
            sys.exit(f"TORCH_CUDA_ARCH_LIST must be like '8.0;9.0+PTX', got {entry!r}.\n{DISABLE_CUDA_HINT}")
        arch = match[1] + match[2]
        flags += [
            f"-gencode=arch=compute_{arch},code={kind}_{arch}"
            for kind in ("sm", "compute")[: 1 + bool(match[3])]
        ]
    return flags


class NinjaBuild(build_ext):
    """Parallel, incremental build that tracks changes to sources, headers and flags."""

    def build_extensions(self) -> None:
        ninja_path = Path(self.build_temp, "build.ninja")
        ninja_path.parent.mkdir(parents=True, exist_ok=True)
        with ninja_path.open("w") as file:
            ninja = Writer(file)
            ninja.variable("builddir", self.build_temp)
            ninja.rule(
                "compile", "$compiler -MMD -MF $out.d -c $in -o $out", depfile="$out.d", description="$in"
            )
            ninja.rule("link", "$linker -shared $in -o $out", description="$out")
            libraries = {extension.name: self.write_rules(ninja, extension) for extension in self.extensions}

        command = [sys.executable, "-m", "ninja", "-f", str(ninja_path)]
        if subprocess.run(command).returncode == 0:
            return
        # The failure is attributed to nvcc if the CPU modules build on their own.
        cpu_libraries = [library for name, library in libraries.items() if name != CUDA_MODULE]
        if CUDA_MODULE in libraries and not (
            cpu_libraries and subprocess.run(command + cpu_libraries).returncode
        ):
            sys.exit(
                f"{shutil.which('nvcc')} could not build the CUDA kernels; see its output above. "
                "They require CUDA 11.8 or newer and a g++ version that it supports "
                f"(set CXX to select one).\n{DISABLE_CUDA_HINT}"
            )
        sys.exit("The C++ kernels could not be built. They require g++ 11 or newer (set CXX to select one).")

    def write_rules(self, ninja: Writer, extension: Extension) -> str:
        """Write the compile and link rules of `extension`, and return the path of its library."""
        cxx = shlex.split(os.environ.get("CXX", "g++"))
        module_define = f"-DCPSEG_MODULE={extension.name.removeprefix('cpseg_fast.')}"
        host_compiler = [*cxx, *INCLUDE_FLAGS, *CXX_FLAGS, *extension.extra_compile_args, module_define]
        device_compiler, linker = [*host_compiler, "-xc++"], [*cxx, *LINK_FLAGS, *extension.extra_link_args]
        if extension.name == CUDA_MODULE:  # nvcc locates the CUDA runtime and links it statically
            # CXX may include a wrapper and flags, as in "ccache g++ -g".
            host_executable = [argument for argument in cxx if not argument.startswith("-")][-1]
            linker = ["nvcc", f"-ccbin={host_executable}", *get_gencode_flags()]
            device_compiler = [*linker, *NVCC_FLAGS]

        objects = [str(Path(self.build_temp, extension.name, f"{source}.o")) for source in extension.sources]
        for source, target in zip(extension.sources, objects, strict=True):
            compiler = device_compiler if source.endswith(".cu") else host_compiler
            ninja.build(target, "compile", source, variables={"compiler": shlex.join(compiler)})
        library = self.get_ext_fullpath(extension.name)
        ninja.build(library, "link", objects, variables={"linker": shlex.join(linker)})
        return library


extensions = [make_cpu_extension(*item) for item in INSTRUCTION_SETS.items()]
if requested_modules := os.environ.get("CPSEG_MODULES"):
    extensions_by_name = {
        extension.name: extension
        for extension in (*extensions, make_cuda_extension(), make_emulated_cuda_extension())
    }
    extensions = [extensions_by_name[f"cpseg_fast.{name}"] for name in requested_modules.split(",")]
elif shutil.which("nvcc") and os.environ.get("CPSEG_CUDA") != "0":
    extensions.append(make_cuda_extension())

setup(
    packages=[
        *find_packages(include=["cpseg_fast*"], exclude=["cpseg_fast.kernels*"]),
        "cpseg_fast.kernels",
        *(f"cpseg_fast.kernels.{name}" for name in find_packages("kernels")),
    ],
    package_dir={"cpseg_fast.kernels": "kernels"},
    package_data={"cpseg_fast": ["py.typed"]},
    ext_modules=extensions,
    cmdclass={"build_ext": NinjaBuild},
)
