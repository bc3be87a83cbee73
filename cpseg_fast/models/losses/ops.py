"""The internal registered ops of the fused losses. Triton has all of them, and C++ has the contour model's.

An op's arguments are the fields of a named tuple of `cpseg_fast.structures.model_losses`, in order.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cpseg_fast import _native
from cpseg_fast._dispatch.backends import get_kernels, select_backend
from cpseg_fast._dispatch.registration import Op, define_op, register_backward
from cpseg_fast.models.losses import cpu_kernels
from cpseg_fast.structures.model_losses import (
    CondInstLossInputs,
    ContourLossInputs,
    LossState,
    OutputLayerGradients,
    OutputLayerInputs,
)

_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", bool: "bool", int: "int", float: "float"}


def has_fused_losses(tensor: Tensor) -> bool:
    """Return whether ops on `tensor` run on Triton, which they also do if the CUDA backend is selected."""
    return select_backend(tensor) == "triton"


def has_fused_contour_losses(tensor: Tensor) -> bool:
    """Return whether ops on `tensor` run on Triton or on the C++ kernels."""
    return select_backend(tensor) != "reference" and tensor.dtype != torch.float64


def _uses_cpu_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu and not has_fused_losses(tensor)


@cache
def _import_kernels(name: str) -> ModuleType:
    get_kernels("triton")  # raises RuntimeError with the reason if Triton is unavailable
    return import_module(f"cpseg_fast.kernels.model_losses.{name}")


def _format_parameters(fields: type) -> str:
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields.__annotations__.items())


def _format_results(count: int) -> str:
    return f"({', '.join(['Tensor'] * count)})"


def _make_contiguous(arguments: tuple[Any, ...]) -> list[Any]:
    return [value.contiguous() if isinstance(value, Tensor) else value for value in arguments]


def _allocate_gradients(inputs: Any, names: tuple[str, ...]) -> tuple[Tensor, ...]:
    return tuple(
        torch.empty_like(getattr(inputs, name), memory_format=torch.contiguous_format) for name in names
    )


def _allocate_predictions(*arguments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    inputs = OutputLayerInputs(*arguments)
    row_count, length_count = inputs.valid.shape[0], inputs.length_bias.shape[0]
    row_strides = inputs.features.new_empty(row_count, dtype=torch.float32)
    predictions = row_strides.new_empty((row_count, length_count + inputs.linear_bias.shape[0]))
    return predictions, row_strides.new_empty((row_count, length_count)), row_strides


@define_op(
    f"output_layers({_format_parameters(OutputLayerInputs)}) -> {_format_results(3)}",
    fake=_allocate_predictions,
)
def output_layers(*arguments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the predictions [M,K1+K2], the lengths before their activation, and each row's stride."""
    predictions, raw_lengths, row_strides = _allocate_predictions(*arguments)
    inputs = OutputLayerInputs(*_make_contiguous(arguments))
    is_cpu = _uses_cpu_kernels(predictions)
    apply_layers = _native.cpu.output_layers if is_cpu else _import_kernels("output_layers").apply_layers
    apply_layers(inputs, predictions, raw_lengths, row_strides)
    return predictions, raw_lengths, row_strides


def _allocate_layer_gradients(
    grad: Tensor, raw_lengths: Tensor, row_strides: Tensor, *arguments: Tensor
) -> tuple[Tensor, ...]:
    return _allocate_gradients(OutputLayerInputs(*arguments), OutputLayerGradients._fields)


@define_op(
    "output_layers_backward(Tensor grad, Tensor raw_lengths, Tensor row_strides, "
    f"{_format_parameters(OutputLayerInputs)}) -> {_format_results(len(OutputLayerGradients._fields))}",
    fake=_allocate_layer_gradients,
)
def _output_layers_backward(
    grad: Tensor, raw_lengths: Tensor, row_strides: Tensor, *arguments: Tensor
) -> tuple[Tensor, ...]:
    gradients = _allocate_layer_gradients(grad, raw_lengths, row_strides, *arguments)
    inputs = OutputLayerInputs(*_make_contiguous(arguments))
    if _uses_cpu_kernels(grad):
        compute_gradients = _native.cpu.output_layers_backward
    else:
        compute_gradients = _import_kernels("output_layers_backward").compute_gradients
    compute_gradients(grad.contiguous(), inputs, raw_lengths, row_strides, OutputLayerGradients(*gradients))
    return gradients


register_backward(output_layers, _output_layers_backward)


def _define_loss_op(
    model_name: str,
    input_type: type[ContourLossInputs | CondInstLossInputs],
    differentiable_names: tuple[str, ...],
    allocate_shape_targets: Callable[[Any], Tensor],
) -> Op[*tuple[Any, ...], tuple[Tensor, ...]]:
    """Register `<model_name>_losses`, which returns the terms [T] and then the fields of a `LossState`."""

    def allocate_outputs(*arguments: Any) -> tuple[Tensor, ...]:
        inputs = input_type(*arguments)
        terms = inputs.origins.new_empty(len(inputs.get_term_names()))
        return terms, *LossState(
            weight_sums=torch.empty_like(terms),
            centerness=terms.new_empty(inputs.valid.shape),
            quality_targets=terms.new_empty(inputs.valid.shape),
            shape_targets=allocate_shape_targets(inputs),
        )

    def get_loss_kernels(tensor: Tensor) -> ModuleType:
        is_cpu = input_type is ContourLossInputs and _uses_cpu_kernels(tensor)
        return cpu_kernels if is_cpu else _import_kernels(model_name)

    def compute_losses(*arguments: Any) -> tuple[Tensor, ...]:
        terms, *state = allocate_outputs(*arguments)
        inputs = input_type(*_make_contiguous(arguments))
        get_loss_kernels(terms).compute_losses(inputs, terms, LossState(*state))
        return terms, *state

    def unpack_arguments(arguments: tuple[Any, ...]) -> tuple[LossState, Any]:
        values, state_size = _make_contiguous(arguments), len(LossState._fields)
        return LossState(*values[:state_size]), input_type(*values[state_size:])

    def allocate_gradients(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        _, inputs = unpack_arguments(arguments)
        return _allocate_gradients(inputs, differentiable_names)

    def compute_gradients(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        state, inputs = unpack_arguments(arguments)
        gradients = _allocate_gradients(inputs, differentiable_names)
        keywords = {
            f"grad_{name}": value for name, value in zip(differentiable_names, gradients, strict=True)
        }
        get_loss_kernels(grad).compute_gradients(grad.contiguous(), inputs, state, **keywords)
        return gradients

    parameters = _format_parameters(input_type)
    schema = f"{model_name}_losses({parameters}) -> {_format_results(1 + len(LossState._fields))}"
    backward_schema = (
        f"{model_name}_losses_backward(Tensor grad, {_format_parameters(LossState)}, {parameters}) "
        f"-> {_format_results(len(differentiable_names))}"
    )
    op = define_op(schema, fake=allocate_outputs)(compute_losses)
    register_backward(op, define_op(backward_schema, fake=allocate_gradients)(compute_gradients))
    return op


contour_losses = _define_loss_op(
    "contour",
    ContourLossInputs,
    ("class_logits", "quality_logits", "predictions", "semantic_logits"),
    lambda inputs: inputs.semantic_logits.new_empty(inputs.semantic_logits.shape, dtype=torch.int8),
)
condinst_losses = _define_loss_op(
    "condinst",
    CondInstLossInputs,
    ("class_logits", "quality_logits", "box_distances", "dice_losses"),
    lambda inputs: inputs.origins.new_empty((inputs.valid.shape[0], 4)),
)
