"""ONNX functions that compute one instance's mask within its box, by the rules of the reference ops.

Each public function returns the flattened pixels of the mask's bounding box, and that box. Pairs are (x, y),
and a window is the int64 range [low, high) along each axis. ONNX Script translates the source of these
functions, so they can use only ONNX operators, arithmetic and constant indices.
"""

from onnx import TensorProto
from onnxscript import opset20 as op
from onnxscript import script
from onnxscript.values import Opset

DOMAIN = Opset("cpseg_fast", 1)
BOOL, DOUBLE, FLOAT = TensorProto.BOOL, TensorProto.DOUBLE, TensorProto.FLOAT
INT32, INT64, UINT8 = TensorProto.INT32, TensorProto.INT64, TensorProto.UINT8


@script(DOMAIN, default_opset=op)
def _truncate(values):
    return op.Cast(op.Cast(values, to=INT64), to=DOUBLE)


@script(DOMAIN, default_opset=op)
def _to_pixel(subpixel, extent):
    return op.Min(op.Max((op.Cast(subpixel, to=INT64) + 2) / 5, 0), extent)


@script(DOMAIN, default_opset=op)
def _rasterize(contour, extent):
    """Return `reference.rasterize` of `contour` [K,2] in a nonempty window, and its `low` and `high`."""
    a = _truncate(op.Cast(contour, to=DOUBLE) * 5.0 + 0.5)
    b = op.Concat(a[1:], a[:1], axis=0)
    edge_low, edge_high = _to_pixel(op.Min(a, b), extent), _to_pixel(op.Max(a, b), extent)
    low = op.ReduceMin(edge_low, [0], keepdims=0)
    high = op.Max(op.ReduceMax(edge_high, [0], keepdims=0), low + 1)

    # The row at which each of the K edges crosses the center of each column: [K,width].
    column = op.Range(low[0], high[0], 1)
    center = op.Cast(column * 5 + 3, to=DOUBLE)
    dx, dy = op.Split(b - a, axis=1, num_outputs=2)
    is_steep = op.Abs(dx) < op.Abs(dy)
    x0, y0 = op.Split(op.Where(op.Where(is_steep, dy, dx) >= 0.0, a, b), axis=1, num_outputs=2)
    slope = dy / dx
    shallow_y = op.Min(y0 + slope * (center - 1.0 - x0), y0 + slope * (center - x0)) + 0.5
    nearest = op.Round((center - 0.5 - x0) * slope)
    is_past_center = op.Equal(x0 + dx / dy * nearest + 0.5 >= center, slope > 0.0)
    steep_y = y0 + nearest - op.Cast(is_past_center, to=DOUBLE)
    row = _to_pixel(op.Where(is_steep, steep_y, shallow_y), high[1])
    is_crossing = (edge_low[:, :1] <= column) & (column < edge_high[:, :1])

    # A pixel is inside if an odd number of crossings are at or above it.
    size = high - low
    zeros = op.Cast(op.Expand(0, op.Concat(size[1:] + 1, size[:1], axis=0)), to=INT32)
    crossings = op.ScatterElements(
        zeros, op.Max(row - low[1], 0), op.Cast(is_crossing, to=INT32), reduction="add"
    )
    return op.Cast(op.BitwiseAnd(op.CumSum(crossings[:-1], 0), 1), to=BOOL), low, high


@script(DOMAIN, default_opset=op)
def _to_cell_position(pixel, scale):
    return op.Max((op.Cast(pixel, to=FLOAT) + 0.5) * scale - 0.5, 0.0)


@script(DOMAIN, default_opset=op)
def _get_cell_window(maps, low, high, scale):
    """Return the window of `maps` [C,h,w] that holds the bilinear taps of a window of pixels."""
    extent = op.Gather(op.Shape(maps), [2, 1])
    first = op.Cast(_to_cell_position(low, scale), to=INT64)
    last = op.Cast(_to_cell_position(high - 1, scale), to=INT64)
    return op.Min(first, extent - 1), op.Min(last + 2, extent)


@script(DOMAIN, default_opset=op)
def _sample_and_transpose(cells, first_cell, low, high, scale):
    """Interpolate `cells` [M,w] along its last axis at the pixels [low, high). Returns [high - low,M]."""
    cells_by_row, last_index = op.Transpose(cells), op.Shape(cells)[1] - 1
    position = _to_cell_position(op.Range(low, high, 1), scale) - op.Cast(first_cell, to=FLOAT)
    position = op.Min(position, op.Cast(last_index, to=FLOAT))
    lower_index = op.Cast(position, to=INT64)
    lower = op.Gather(cells_by_row, lower_index)
    upper = op.Gather(cells_by_row, op.Min(lower_index + 1, last_index))
    return lower + op.Unsqueeze(position - op.Floor(position), [1]) * (upper - lower)


@script(DOMAIN, default_opset=op)
def _sample_logits(cells, cell_low, low, high, scale):
    """Return `reference.sampling.sample_logits` in a window, from the `cells` [h,w] at `cell_low`."""
    columns = _sample_and_transpose(cells, cell_low[0], low[0], high[0], scale[0])
    return _sample_and_transpose(columns, cell_low[1], low[1], high[1], scale[1])


@script(DOMAIN, default_opset=op)
def _crop_to_bounding_box(mask, corner):
    """Return the results for a `mask` [h,w] whose first pixel is at `corner`. An empty box has no area."""
    values = op.Cast(mask, to=UINT8)
    columns, rows = op.ReduceMax(values, [0], keepdims=0), op.ReduceMax(values, [1], keepdims=0)
    low = op.Concat(op.ArgMax(columns), op.ArgMax(rows), axis=0)
    last = op.Concat(op.ArgMax(columns, select_last_index=1), op.ArgMax(rows, select_last_index=1), axis=0)
    high = (last + 1) * op.Cast(op.ReduceMax(rows), to=INT64)
    return op.Reshape(op.Slice(mask, low, high, [1, 0]), [-1]), op.Concat(corner + low, corner + high, axis=0)


@script(DOMAIN, default_opset=op)
def rasterize_contour(contours, extent):
    """Rasterize one row of `contours` [N,K,2] on an image of `extent`."""
    mask, low, _ = _rasterize(contours, extent)
    pixels, box = _crop_to_bounding_box(mask, low)
    return pixels, box


@script(DOMAIN, default_opset=op)
def fuse_contour(contours, labels, thresholds, semantic, map_scale, extent):
    """Intersect one rasterized contour with the pixels where its class's logit exceeds its threshold."""
    mask, low, high = _rasterize(contours, extent)
    cell_low, cell_high = _get_cell_window(semantic, low, high, map_scale)
    plane = op.Unsqueeze(labels, [0])
    starts, ends = op.Concat(cell_low, plane, axis=0), op.Concat(cell_high, plane + 1, axis=0)
    cells = op.Squeeze(op.Slice(semantic, starts, ends, [2, 1, 0]), [0])
    mask = mask & (_sample_logits(cells, cell_low, low, high, map_scale) > thresholds)
    pixels, box = _crop_to_bounding_box(mask, low)
    return pixels, box


@script(DOMAIN, default_opset=op)
def apply_mask_head(params, points, reaches, crop_boxes, features, stride, map_scale, extent):
    """Threshold one `reference.dynamic_mask_head` at the pixels whose centers are in its crop box."""
    bounds = op.Min(op.Max(op.Cast(op.Ceil(op.Reshape(crop_boxes, [2, 2]) - 0.5), to=INT64), 0), extent)
    low = bounds[0]
    high = op.Max(bounds[1], low + 1)
    has_pixels = op.ReduceMin(bounds[1] - low) > 0
    cell_low, cell_high = _get_cell_window(features, low, high, map_scale)
    window = op.Slice(features, cell_low, cell_high, [2, 1])
    window_size = op.Shape(window, start=1)

    half_stride = op.Div(stride, op.Constant(value_int=2))
    x = op.Cast(op.Range(cell_low[0], cell_high[0], 1) * stride + half_stride, to=FLOAT)
    y = op.Cast(op.Range(cell_low[1], cell_high[1], 1) * stride + half_stride, to=FLOAT)
    relative_x = op.Expand(op.Reshape((points[0] - x) / reaches, [1, 1, -1]), window_size)
    relative_y = op.Expand(op.Reshape((points[1] - y) / reaches, [1, -1, 1]), window_size)
    inputs = op.Flatten(op.Concat(relative_x, relative_y, window, axis=0))
    param_counts = op.Concat(op.Shape(inputs, end=1) * 8, [64, 8, 8, 8, 1], axis=0)
    w1, w2, w3, b1, b2, b3 = op.Split(params, param_counts)
    hidden = op.Relu(op.Reshape(w1, [8, -1]) @ inputs + op.Unsqueeze(b1, [1]))
    hidden = op.Relu(op.Reshape(w2, [8, 8]) @ hidden + op.Unsqueeze(b2, [1]))
    logits = op.Reshape(op.Unsqueeze(w3, [0]) @ hidden + b3, window_size)
    mask = (_sample_logits(logits, cell_low, low, high, map_scale) > 0.0) & has_pixels
    pixels, box = _crop_to_bounding_box(mask, low)
    return pixels, box
