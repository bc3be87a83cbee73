"""ONNX functions that select the final detections, given their flattened `masks` and their `boxes` [N,4]."""

from onnxscript import opset20 as op
from onnxscript import script

from cpseg_fast.engine.onnx_graph.instance_masks import DOMAIN, DOUBLE, INT32, INT64


@script(DOMAIN, default_opset=op)
def _crop_mask(masks, start, box, window):
    """Return the pixels inside `window` of the mask that has `box` and begins at `masks[start]`."""
    extent = box[2:] - box[:2]
    pixels = op.Slice(masks, start, start + op.ReduceProd(extent))
    mask = op.Reshape(pixels, op.Gather(extent, [1, 0]))
    return op.Slice(mask, window[:2] - box[:2], window[2:] - box[:2], [1, 0])


@script(DOMAIN, default_opset=op)
def select_primary_detections(masks, boxes, labels, is_nonempty, min_iou):
    """Return the pixels of the detections that `find_primary_detections` keeps, and bool [N] for those."""
    low, high = op.Split(boxes, axis=1, num_outputs=2)
    pixel_counts = op.ReduceProd(op.Max(high - low, 0), [1])
    ends = op.CumSum(pixel_counts, 0)
    starts = ends - pixel_counts
    cumulative_areas = op.CumSum(op.Pad(op.Cast(masks, to=INT32), [1, 0]), 0)
    areas = op.Gather(cumulative_areas, ends) - op.Gather(cumulative_areas, starts)
    areas = op.Cast(op.Squeeze(areas, [1]), to=DOUBLE)

    rows = op.Range(0, op.Size(labels), 1)
    is_kept = op.Identity(is_nonempty)
    for row in range(op.Size(labels)):
        box, area = op.Gather(boxes, row), op.Gather(areas, row)
        window_low, window_high = op.Max(low, box[:2]), op.Min(high, box[2:])
        window_areas = op.ReduceProd(op.Max(window_high - window_low, 0), [1], keepdims=0)
        can_match = op.Cast(window_areas, to=DOUBLE) >= min_iou * op.Max(areas, area)
        is_other_class = op.Not(op.Equal(labels, op.Gather(labels, row)))
        candidates = op.Compress(rows, is_kept & (rows < row) & is_other_class & can_match)
        for position in range(op.Size(candidates)):
            other = op.Gather(candidates, position)
            window = op.Concat(op.Gather(window_low, other), op.Gather(window_high, other), axis=0)
            first = _crop_mask(masks, op.Gather(starts, row), box, window)
            second = _crop_mask(masks, op.Gather(starts, other), op.Gather(boxes, other), window)
            intersection = op.Cast(op.ReduceSum(op.Cast(first & second, to=INT64), keepdims=0), to=DOUBLE)
            iou = intersection / (area + op.Gather(areas, other) - intersection)
            is_kept = is_kept & op.Not(op.Equal(rows, row) & (iou >= min_iou))

    # A running sum of +1 at each kept mask's start and -1 at its end marks the kept pixels.
    steps = op.Cast(is_kept, to=INT32)
    bounds = op.Concat(starts, ends, axis=0)
    zeros = op.Expand(cumulative_areas[:1], op.Shape(cumulative_areas))
    deltas = op.ScatterND(zeros, bounds, op.Concat(steps, -steps, axis=0), reduction="add")
    return op.Compress(masks, op.CumSum(deltas[:-1], 0) > 0), is_kept
