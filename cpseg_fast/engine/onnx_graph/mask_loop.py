"""The last stage of an exported graph: a loop that computes each detection's mask."""

import onnx
import onnx.inliner
from onnx import TensorProto, helper

from cpseg_fast.engine.inference.overlaps import SAME_OBJECT_IOU
from cpseg_fast.engine.onnx_graph import instance_masks
from cpseg_fast.engine.onnx_graph.selection import select_primary_detections
from cpseg_fast.models.base import ExportedTensors

OPSET_VERSION = instance_masks.op.version
INPUT_PREFIX = "decoded_"  # of the traced graph's outputs, which this stage consumes
# The graph's outputs, in order, if the model has them. The first six are those of version 0.1.0.
OUTPUT_NAMES = (
    *("contours", "scores", "labels", "semantic", "scale", "min_size"),
    *("boxes", "masks", "exceeded_limits"),
)

# Inserting into a sequence takes time proportional to its length, so instances are processed in chunks.
MASK_LOOP = """
mask_loop () => () {{
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    chunk_size = Constant <value_int = 256> ()
    no_pixels = Constant <value = bool[0] {{}}> ()
    no_boxes = Constant <value = int64[0,4] {{}}> ()
    no_pixel_chunks = SequenceConstruct (no_pixels)
    no_box_chunks = SequenceConstruct (no_boxes)
    instance_count = Size (decoded_scores)
    padded_count = Add (instance_count, chunk_size)
    last_padded_index = Sub (padded_count, one)
    chunk_count = Div (last_padded_index, chunk_size)
    pixel_chunks, box_chunks = Loop (chunk_count, "", no_pixel_chunks, no_box_chunks) <
        body = process_chunk (int64 chunk, bool chunk_condition, pixels_in, boxes_in)
            => (bool next_chunk_condition, pixels_out, boxes_out) {{
            chunk_start = Mul (chunk, chunk_size)
            remaining_count = Sub (instance_count, chunk_start)
            chunk_length = Min (remaining_count, chunk_size)
            crops, chunk_boxes = Loop (chunk_length, "", no_pixel_chunks) <
                body = process_instance (int64 offset, bool instance_condition, crops_in)
                    => (bool next_instance_condition, crops_out, int64[4] instance_box) {{
                    instance = Add (chunk_start, offset)
                    {gathers}
                    crop, instance_box = {function} ({arguments})
                    crops_out = SequenceInsert (crops_in, crop)
                    next_instance_condition = Identity (instance_condition)
                }}
            >
            chunk_pixels = ConcatFromSequence <axis = 0> (crops)
            pixels_out = SequenceInsert (pixels_in, chunk_pixels)
            boxes_out = SequenceInsert (boxes_in, chunk_boxes)
            next_chunk_condition = Identity (chunk_condition)
        }}
    >
    decoded_masks = ConcatFromSequence <axis = 0> (pixel_chunks)
    decoded_boxes = ConcatFromSequence <axis = 0> (box_chunks)
    right_index = Constant <value_int = 2> ()
    box_lefts = Gather <axis = 1> (decoded_boxes, zero)
    box_rights = Gather <axis = 1> (decoded_boxes, right_index)
    is_nonempty = Less (box_lefts, box_rights)
    {selection}
    {outputs}
}}
"""
SELECT_NONEMPTY = "masks = Identity (decoded_masks) is_selected = Identity (is_nonempty)"
SELECT_PRIMARY = f"""
    min_iou = Constant <value = double {{{SAME_OBJECT_IOU}}}> ()
    masks, is_selected = cpseg_fast.select_primary_detections (
        decoded_masks, decoded_boxes, decoded_labels, is_nonempty, min_iou
    )
"""


def append_mask_loop(model: onnx.ModelProto, tensors: ExportedTensors, class_count: int) -> onnx.ModelProto:
    """Return a graph with the outputs `OUTPUT_NAMES`, without empty masks or an object's further labels.

    The outputs of `model` are `tensors`, named with `INPUT_PREFIX`. It is modified.
    """
    function = getattr(instance_masks, tensors.mask_function)
    function_proto = function.to_function_proto()
    gathered = [name for name in function_proto.input if name in tensors.per_instance]
    copied = [name for name in OUTPUT_NAMES if name in tensors.shared]
    filtered = [name for name in OUTPUT_NAMES if name in tensors.per_instance or name == "boxes"]
    source = MASK_LOOP.format(
        gathers=" ".join(f"instance_{name} = Gather ({INPUT_PREFIX}{name}, instance)" for name in gathered),
        function=f"{function_proto.domain}.{function_proto.name}",
        arguments=", ".join(
            ("instance_" if name in gathered else INPUT_PREFIX) + name for name in function_proto.input
        ),
        selection=SELECT_PRIMARY if class_count > 1 else SELECT_NONEMPTY,
        outputs=" ".join(
            [f"{name} = Identity ({INPUT_PREFIX}{name})" for name in copied]
            + [f"{name} = Compress <axis = 0> ({INPUT_PREFIX}{name}, is_selected)" for name in filtered]
        ),
    )
    model.graph.node.extend(onnx.parser.parse_graph(source).node)
    for called in (function, select_primary_detections):
        model.functions.extend([*called.to_model_proto().functions, called.to_function_proto()])
    model.opset_import.append(helper.make_opsetid(function_proto.domain, instance_masks.DOMAIN.version))

    types = {output.name.removeprefix(INPUT_PREFIX): output.type for output in model.graph.output}
    types["boxes"] = helper.make_tensor_type_proto(TensorProto.INT64, [0, 4])
    types["masks"] = helper.make_tensor_type_proto(TensorProto.BOOL, ["mask_pixel_count"])
    outputs = [helper.make_value_info(name, types[name]) for name in OUTPUT_NAMES if name in types]
    for output in outputs:
        if output.name in filtered:
            output.type.tensor_type.shape.dim[0].dim_param = "detection_count"
    del model.graph.output[:]
    model.graph.output.extend(outputs)
    return onnx.inliner.inline_local_functions(model)
