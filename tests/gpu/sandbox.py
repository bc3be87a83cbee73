"""A copy of the checkout for running tests with sanitizers or with faults injected into the sources.

`python -m tests.gpu.sandbox ARGS` runs pytest with the C++ and CUDA kernels under AddressSanitizer and UBSan.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from cpseg_fast._native import INSTRUCTION_SET
from tests.gpu import emulation
from tests.gpu.emulation import ROOT


class Sandbox:
    def __init__(self, root, sanitized):
        """Copy the sources with their modification times, so that builds in `root` are incremental."""
        self.root, self.sanitized = Path(root), sanitized
        self.environment = os.environ | {"CPSEG_SANITIZE": str(int(sanitized)), "CUDA_VISIBLE_DEVICES": ""}
        for directory in ("cpseg_fast", "csrc", "kernels", "tests"):
            shutil.rmtree(self.root / directory, ignore_errors=True)
            shutil.copytree(ROOT / directory, self.root / directory, symlinks=True)
        for file in ("README.md", "pyproject.toml", "setup.py"):
            shutil.copy2(ROOT / file, self.root)

    def build_cpu_module(self):
        command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace", "--force"]
        modules = {"CPSEG_MODULES": f"_cpu_{INSTRUCTION_SET}"}
        subprocess.run(command, cwd=self.root, env=self.environment | modules, check=True)

    def pytest(self, *arguments, **options):
        emulation.build(self.root, self.environment)
        environment = self.environment | (get_sanitizer_environment() if self.sanitized else {})
        # Sanitizers write to file descriptor 2 and then exit, so descriptor-level capture would lose reports.
        command = [sys.executable, "-m", "pytest", "--capture=sys", *arguments]
        return subprocess.run(command, cwd=self.root, env=environment, text=True, **options)


def get_sanitizer_environment():
    """Preload ASan, which Python does not link, and libstdc++, which ASan needs to intercept exceptions."""
    compiler = os.environ.get("CXX", "g++").split()
    libraries = (
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    return {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


if __name__ == "__main__":
    sandbox = Sandbox(ROOT / "build" / "sanitized", sanitized=True)
    sandbox.build_cpu_module()
    sys.exit(sandbox.pytest(*sys.argv[1:]).returncode)
