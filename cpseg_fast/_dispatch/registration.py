"""Op registration with torch.library, and the dispatcher bypass for eager calls."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cpseg_fast._dispatch.eager import can_bypass_dispatcher
from cpseg_fast._dispatch.torch_internals import any_requires_grad, is_transform_active

# Library.define costs less per call than torch.library.custom_op, and does not import dynamo.
_library = torch.library.Library("cpseg_fast", "DEF")

# The schema arguments that carry the four tensors of a Polygons.
POLYGONS_SCHEMA = "Tensor points, Tensor part_starts, Tensor instance_starts, Tensor holes"


class Op[*Arguments, Result]:
    """A Python function and the torch op under which it is registered.

    Eager calls on plain tensors invoke `function` directly to avoid dispatcher overhead. Under tracing,
    dispatch modes, functorch transforms or the profiler, and for tensor subclasses, calls use `registered`.
    `register_backward` adds the autograd functions `with_autograd` and `with_transforms`.
    """

    def __init__(self, name: str, schema: str, function: Callable[[*Arguments], Result]) -> None:
        self.name = name
        self.schema = schema
        self.function = function
        self.registered = getattr(torch.ops.cpseg_fast, name).default
        self.with_autograd: Callable[..., Result] = self.registered
        self.with_transforms: Callable[..., Result] | None = None

    def __call__(self, *arguments: *Arguments) -> Result:
        if self.with_transforms is not None and is_transform_active():
            return self.with_transforms(*arguments)
        if not can_bypass_dispatcher(*arguments):
            return self.registered(*arguments)
        if torch.is_grad_enabled() and any_requires_grad(*arguments):
            return self.with_autograd(*arguments)
        return self.function(*arguments)


def define_op[*Arguments, Result](
    schema: str, *, fake: Callable[..., object]
) -> Callable[[Callable[[*Arguments], Result]], Op[*Arguments, Result]]:
    """Return a decorator that registers a function as `torch.ops.cpseg_fast.<name>` and wraps it in an Op.

    Args:
        schema: The op's schema. Its last argument is the backend name, so that traced graphs and backward
            passes use the backend of the original call.
        fake: Takes the op's arguments and returns uninitialized outputs.
    """

    def register_function(function: Callable[[*Arguments], Result]) -> Op[*Arguments, Result]:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"cpseg_fast::{name}", fake, lib=_library)
        return Op(name, schema, function)

    return register_function


def register_backward(op: Op[*tuple[Any, ...], Any], backward: Op[*tuple[Any, ...], Any]) -> None:
    """Make the first output of `op` once differentiable.

    Args:
        op: The forward op. Its tensor arguments must precede all others.
        backward: Called as `backward(grad, *auxiliary_outputs, *arguments)`. Returns the gradient of the
            first argument, or a tuple with those of the leading arguments.
    """
    argument_schema, _ = op.schema.split("->")
    tensor_count = len(re.findall(r"\bTensor\b", argument_schema))

    def save_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        auxiliary_outputs = output[1:] if isinstance(output, tuple) else ()
        if auxiliary_outputs:
            ctx.mark_non_differentiable(*auxiliary_outputs)
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*auxiliary_outputs, *inputs[:tensor_count])
        ctx.options = inputs[tensor_count:]

    def compute_gradients(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        grads = () if grad is None else backward(grad, *ctx.saved_tensors, *ctx.options)
        grads = grads if isinstance(grads, tuple) else (grads,)
        return grads + (None,) * (tensor_count + len(ctx.options) - len(grads))

    def run_forward(ctx: Any, *inputs: Any) -> Any:
        output = op.function(*inputs)
        save_context(ctx, inputs, output)
        return output

    def raise_double_backward_error(*_: Any) -> None:
        raise RuntimeError(f"{op.name} has no second derivative, except under use_backend('reference')")

    torch.library.register_autograd(op.registered, compute_gradients, setup_context=save_context)
    torch.library.register_autograd(backward.registered, raise_double_backward_error)
    methods = {"forward": staticmethod(run_forward), "backward": staticmethod(compute_gradients)}
    autograd_function: Any = type(op.name, (torch.autograd.Function,), methods)
    op.with_autograd = autograd_function.apply
    op.with_transforms = _make_transformable(op, save_context, compute_gradients)
    backward.with_transforms = _make_transformable(backward, lambda *_: None, raise_double_backward_error)


def _make_transformable(
    op: Op[*tuple[Any, ...], Any], save_context: Callable[..., None], compute_gradients: Callable[..., Any]
) -> Callable[..., Any]:
    """Wrap `op` in an autograd function that torch.func supports.

    With `torch.library.register_autograd` alone, `torch.func.grad` raises and forward mode returns zeros.
    """

    def run_forward(*inputs: Any) -> Any:
        return op.registered(*inputs)

    def raise_forward_mode_error(*_: Any) -> None:
        raise RuntimeError(f"{op.name} has no forward-mode derivative, except under use_backend('reference')")

    methods = {
        "forward": staticmethod(run_forward),
        "setup_context": staticmethod(save_context),
        "backward": staticmethod(compute_gradients),
        "jvp": staticmethod(raise_forward_mode_error),
        "generate_vmap_rule": True,
    }
    autograd_function: Any = type(op.name, (torch.autograd.Function,), methods)
    return autograd_function.apply
