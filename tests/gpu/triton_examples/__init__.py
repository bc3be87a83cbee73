"""Small calls of each op, whose launches the compile tests record.

To add an op, write a function with `@example` in any module of this package. Each keyword lists the values
that change the kernels' types or constants: `make test` compiles the first of each, and `make test-deep`
every pair of them.
"""

import pkgutil
from importlib import import_module

from tests.gpu.triton_examples.registry import EXAMPLES

__all__ = ["EXAMPLES"]

for module in pkgutil.iter_modules(__path__, f"{__name__}."):
    import_module(module.name)
