"""The `export` command: a model with its preprocessing, decoding and masks as one ONNX graph."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cpseg_fast.data.images import compute_input_size, normalize_image, resize_image
from cpseg_fast.data.intensity import convert_for_export
from cpseg_fast.engine.inference.predictor import Predictor
from cpseg_fast.engine.outputs.atomic import open_atomic
from cpseg_fast.engine.outputs.directory import open_outputs
from cpseg_fast.models import Model, ResizeInfo
from cpseg_fast.models.base import ExportedTensors

EXAMPLE_SIZE = (601, 703)  # odd sides, so that tracing assumes no divisibility


class _TracedGraph(nn.Module):
    """The graph up to NMS."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def decode(self, image: Tensor) -> ExportedTensors:
        config, size = self.model.config, (image.shape[1], image.shape[2])
        resize_info = ResizeInfo(size, compute_input_size(size, config))
        pixels = resize_image(convert_for_export(image, config), resize_info.input_size)
        outputs = self.model.outputs(normalize_image(pixels, config)[None])
        tensors = self.model.decode_for_export(outputs, resize_info)
        geometry = {"extent": size, "map_scale": resize_info.get_map_scale(config.map_stride)}
        tensors.shared.update({name: torch.tensor(pair[::-1]) for name, pair in geometry.items()})
        return tensors

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        tensors = self.decode(image)
        return *tensors.per_instance.values(), *tensors.shared.values()


def export_onnx(run_directory: Path, output_path: Path, **settings: Any) -> None:
    """Write the graph that docs/export.md describes. `settings` are those of `cpseg_fast.load`."""
    predictor = Predictor.open(run_directory, "cpu", **settings)
    with open_outputs(output_path.parent, [output_path.name], predictor.get_run_paths()) as outputs:
        try:
            with _suppress_log_warnings():
                serialized_model, output_names = _serialize_model(predictor)
        except ValueError as error:
            raise ValueError(f"cannot export {run_directory}: {error}") from error
        with open_atomic(outputs.get_staged_path(output_path.name)) as file:
            file.write(serialized_model)
    print(
        f"Wrote {output_path} with score threshold {predictor.score_threshold:g}: "
        f"image [{predictor.model.config.channel_count},H,W] in, {', '.join(output_names)} out"
    )


def _serialize_model(predictor: Predictor) -> tuple[bytes, list[str]]:
    """Return the ONNX file's contents and the names of the graph's outputs."""
    model = predictor.model
    model.config = replace(model.config, score_threshold=predictor.score_threshold)
    graph, example = _TracedGraph(model).eval(), torch.zeros(model.config.channel_count, *EXAMPLE_SIZE)
    with torch.no_grad():  # an eager call, because the exporter would wrap the model's error in its own
        tensors = graph.decode(example[:, :64, :64])

    from cpseg_fast.engine.onnx_graph.mask_loop import INPUT_PREFIX, OPSET_VERSION, append_mask_loop

    program = torch.onnx.export(
        graph,
        (example,),
        input_names=["image"],
        output_names=[INPUT_PREFIX + name for name in tensors.per_instance | tensors.shared],
        opset_version=OPSET_VERSION,
        dynamic_shapes=({1: "height", 2: "width"},),
        verbose=False,
    )
    assert program is not None
    metadata = {
        "classes": predictor.classes,
        "score_threshold": predictor.score_threshold,
        "channels": model.config.channels,
    }
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    onnx_model = append_mask_loop(program.model_proto, tensors, len(predictor.classes))
    return onnx_model.SerializeToString(), [output.name for output in onnx_model.graph.output]


@contextmanager
def _suppress_log_warnings() -> Iterator[None]:
    """The exporter's optimizer logs a warning for each rewrite that it skips, which needs no action."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous_level)
