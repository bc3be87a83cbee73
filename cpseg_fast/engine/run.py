"""The run directory. Every file in it is replaced atomically, and none contains a pickle.

config.json             the format version, the classes, every setting and the calibration
weights.safetensors     the model
checkpoint.safetensors  the model, the optimizer and the progress in one file, for --resume
metrics.jsonl           the losses and validation scores, by step
"""

import json
import math
import sys
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cpseg_fast.config import Config
from cpseg_fast.engine.inference.calibration import Calibration
from cpseg_fast.engine.outputs.atomic import open_atomic, write_json
from cpseg_fast.models import Model, build_model

FORMAT_VERSION = 2
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "weights.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
LOG_FILE = "metrics.jsonl"
CURVES_FILE = "curves.png"
SAMPLE_FILES = tuple(f"samples/{number}.overlay.png" for number in range(1, 7))
RUN_FILES = (CONFIG_FILE, WEIGHTS_FILE, CHECKPOINT_FILE, LOG_FILE, CURVES_FILE)
METADATA_KEY = "facts"  # the safetensors header entry that holds JSON metadata
CHECKSUM_KEY = "crc32"  # the header entry that holds `_compute_checksum`; files of version 0.1.0 lack it
HEADER_SIZE_BYTES = 8  # a safetensors file starts with the size of its JSON header


def is_run_file(path: Path) -> bool:
    """Return whether the resolved `path` is in a run directory, with a name that `train` writes."""
    name = path.name.casefold()
    if f"{path.parent.name}/{name}" in SAMPLE_FILES:
        return Run.exists(path.parent.parent)
    return name in RUN_FILES and Run.exists(path.parent)


def get_run_paths(directory: Path) -> list[Path]:
    """Return the path of every file that `train` can write to `directory`."""
    return [directory / name for name in (*RUN_FILES, *SAMPLE_FILES)]


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, Any] | None = None) -> None:
    """Atomically write a safetensors file, with a checksum and JSON-serializable `metadata` in its header."""
    contiguous = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {METADATA_KEY: json.dumps(metadata)} if metadata else {}
    header[CHECKSUM_KEY] = _compute_checksum(contiguous, header)
    with open_atomic(path) as file:
        file.write(safetensors.torch.save(contiguous, header))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the metadata that `write_tensors` wrote. A corrupt file raises ValueError."""
    # safe_open opens the path twice, and so could mix two versions of a file that training replaces.
    data = path.read_bytes()
    try:
        tensors = dict(sorted(safetensors.torch.load(data).items()))
        header_end = HEADER_SIZE_BYTES + int.from_bytes(data[:HEADER_SIZE_BYTES], "little")
        header = json.loads(data[HEADER_SIZE_BYTES:header_end]).get("__metadata__") or {}
        if CHECKSUM_KEY in header and header[CHECKSUM_KEY] != (actual := _compute_checksum(tensors, header)):
            raise ValueError(f"its checksum is {actual}, but its header says {header[CHECKSUM_KEY]}")
        return tensors, json.loads(header.get(METADATA_KEY, "{}"))
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(f"{path} is corrupt: {error}") from error


def _compute_checksum(tensors: dict[str, Tensor], header: dict[str, str]) -> str:
    """Return the CRC-32 of the JSON metadata, then of each tensor's name, dtype, shape and bytes."""
    checksum = zlib.crc32(header.get(METADATA_KEY, "").encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            values = tensor.as_strided([tensor.numel()], [1])  # flatten keeps any stride of a single element
            checksum = zlib.crc32(values.view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _parse_log_entry(line: bytes) -> dict[str, float] | None:
    try:
        entry = json.loads(line)
        return entry if "step" in entry and all(map(math.isfinite, entry.values())) else None
    except (ValueError, TypeError, AttributeError, OverflowError):
        return None


@dataclass(frozen=True)
class Run:
    """A run directory and the contents of its `config.json`."""

    directory: Path
    config: Config
    classes: list[str]
    category_ids: list[int | str]  # in the training annotations
    data_digest: str  # of the training objects, so that --resume can detect a different dataset
    calibration: Calibration = field(default_factory=Calibration)

    def __fspath__(self) -> str:
        return str(self.directory)

    @staticmethod
    def exists(directory: Path) -> bool:
        """Return whether `directory` contains any file of a run."""
        return any((directory / name).exists() for name in (CONFIG_FILE, WEIGHTS_FILE, CHECKPOINT_FILE))

    @classmethod
    def open(cls, directory: str | Path) -> "Run":
        """Read `config.json`. Raises ValueError if it is missing, invalid or of a newer format."""
        path = Path(directory) / CONFIG_FILE
        if not path.is_file():
            raise ValueError(f"{directory} is not a run directory: it has no {CONFIG_FILE}")
        try:
            saved = json.loads(path.read_bytes())
            if saved["format_version"] > FORMAT_VERSION:
                raise ValueError(f"format_version {saved['format_version']} needs a newer cpseg-fast")
            settings: Any = {
                name: tuple(value) if isinstance(value, list) else value
                for name, value in saved["config"].items()
            }
            config, calibration = Config(**settings), saved.get("calibration")
            return cls(
                Path(directory),
                config,
                saved["classes"],
                saved["category_ids"],
                saved["data_digest"],
                Calibration(**calibration) if calibration else Calibration.from_config(config),
            )
        except KeyError as error:
            raise ValueError(f"cannot open {path}: it has no {error}") from error
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot open {path}: {error}") from error

    def save(self) -> None:
        """Write `config.json`."""
        saved = {name: value for name, value in asdict(self).items() if name != "directory"}
        write_json(self.directory / CONFIG_FILE, {"format_version": FORMAT_VERSION, **saved})

    def read_weights(self) -> dict[str, Tensor]:
        """Read the state dict of the model."""
        if not (self.directory / WEIGHTS_FILE).is_file():
            raise ValueError(
                f"{self.directory} has no {WEIGHTS_FILE} yet: continue its training with --resume"
            )
        return read_tensors(self.directory / WEIGHTS_FILE)[0]

    def load_model(self, **settings: Any) -> Model:
        """Build the model and load its weights. `settings` override fields of the stored config."""
        model = build_model(replace(self.config, **settings), len(self.classes))
        try:
            model.load_state_dict(self.read_weights())
        except RuntimeError as error:
            raise ValueError(
                f"the weights in {self.directory} do not match its {CONFIG_FILE}: {error}"
            ) from error
        return model

    def read_log(self) -> list[dict[str, float]]:
        """Return the entries of `metrics.jsonl`, or none if it does not exist. Corrupt lines are skipped."""
        path = self.directory / LOG_FILE
        entries = list(map(_parse_log_entry, path.read_bytes().splitlines())) if path.exists() else []
        if None in entries:
            print(f"Skipped {entries.count(None)} corrupt lines of {path}", file=sys.stderr)
        return [entry for entry in entries if entry]

    def write_log(self, log: list[dict[str, float]]) -> None:
        """Replace `metrics.jsonl`."""
        with open_atomic(self.directory / LOG_FILE) as file:
            file.writelines(json.dumps(entry).encode() + b"\n" for entry in log)
