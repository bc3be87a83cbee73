"""Training, evaluation and prediction. Each top-level module implements one command."""

from importlib.metadata import version
from importlib.util import find_spec


def require_packages(*names: str) -> None:
    """Raise ModuleNotFoundError, with the command that installs them, unless all packages are present."""
    if missing := [name for name in names if find_spec(name) is None]:
        # The version is pip's, as torch.__version__ adds a suffix that pip would not find.
        raise ModuleNotFoundError(
            f"the models need the [train] extra, and {', '.join(missing)} cannot be found: "
            f'run pip install ".[train]" torch=={version("torch")} in a checkout of cpseg-fast',
            name=missing[0],
        )


# The command line also requires tyro, and checks for it.
require_packages("matplotlib", "PIL", "safetensors", "tifffile", "timm", "torchvision", "tqdm")
