"""Saves and restores checkpoints, and initializes a model from another run."""

from dataclasses import dataclass, field

from cpseg_fast.engine.run import CHECKPOINT_FILE, WEIGHTS_FILE, Run, read_tensors, write_tensors
from cpseg_fast.engine.training.optimizer import Optimizer
from cpseg_fast.models import Model

MODEL_PREFIX = "model/"


@dataclass
class Progress:
    """How far a run has advanced."""

    step: int = 0  # completed updates
    seconds: float = 0.0  # wall time, accumulated across resumes
    log: list[dict[str, float]] = field(default_factory=list)


class DivergenceError(ValueError):
    """A loss or a weight is not finite."""

    def __init__(self, step: int) -> None:
        super().__init__(f"training diverged by step {step}: start again with a lower --learning-rate")


def save_checkpoint(run: Run, model: Model, optimizer: Optimizer, progress: Progress) -> None:
    """Write the log, the checkpoint and the weights.

    An interruption between the writes is safe: resuming truncates the log and rewrites the weights.
    """
    weights = model.state_dict()
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise DivergenceError(progress.step)
    run.write_log(progress.log)
    tensors = {MODEL_PREFIX + name: tensor for name, tensor in weights.items()}
    metadata = {"step": progress.step, "seconds": progress.seconds, "scaler": optimizer.scaler.state_dict()}
    write_tensors(run.directory / CHECKPOINT_FILE, tensors | optimizer.get_state_tensors(), metadata)
    write_tensors(run.directory / WEIGHTS_FILE, weights)


def restore_checkpoint(run: Run, model: Model, optimizer: Optimizer) -> Progress:
    """Load the run's checkpoint into `model` and `optimizer`, and return its progress."""
    path = run.directory / CHECKPOINT_FILE
    tensors, metadata = read_tensors(path)
    model_keys = [key for key in tensors if key.startswith(MODEL_PREFIX)]
    try:
        model.load_state_dict({key.removeprefix(MODEL_PREFIX): tensors[key] for key in model_keys})
        optimizer.load_state_tensors(tensors)
        optimizer.scaler.load_state_dict(metadata["scaler"])
    except (RuntimeError, KeyError) as error:
        raise ValueError(f"{path} is not a checkpoint of this run: {error}") from error
    log = [entry for entry in run.read_log() if entry["step"] <= metadata["step"]]
    return Progress(metadata["step"], metadata["seconds"], log)


def copy_weights(source: Run, model: Model, classes: list[str]) -> None:
    """Load the weights of `source`. If `classes` differ from its classes, the class layers are not loaded."""
    if model.config.encoder != source.config.encoder:
        raise ValueError(
            f"cannot initialize from {source.directory}: it has encoder {source.config.encoder!r}, "
            f"not {model.config.encoder!r}"
        )
    skipped_layers = [] if classes == source.classes else model.class_layers()
    skipped_prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in skipped_layers)
    current = model.state_dict()
    weights = {
        name: tensor
        for name, tensor in source.read_weights().items()
        if name in current and not name.startswith(skipped_prefixes)
    }
    for name, tensor in weights.items():
        if tensor.shape != current[name].shape:
            raise ValueError(
                f"cannot initialize from {source.directory}: the settings change the shape of {name} "
                f"from {list(tensor.shape)} to {list(current[name].shape)}"
            )
    model.load_state_dict(weights, strict=False)
