"""Removes two redundant costs from Triton's interpreter, which together are over half of its run time."""

from dataclasses import replace

from triton.runtime import interpreter


def accelerate_interpreter():
    # The overflow checks compute a condition for an assertion that is enabled only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # Each call of a device function patches `triton.language` again. Once per launch and package suffices.
    patched_packages = set()
    run_grid = interpreter.GridExecutor.__call__
    patch_and_call = interpreter.InterpretedFunction.__call__

    def reset_and_run_grid(executor, *args, **kwargs):
        patched_packages.clear()
        return run_grid(executor, *args, **kwargs)

    def call_device_function(function, *args, **kwargs):
        package = function.fn.__module__.partition(".")[0]
        if package in patched_packages:
            return function.rewrite()(*args, **kwargs)
        patched_packages.add(package)
        return patch_and_call(function, *args, **kwargs)

    interpreter.GridExecutor.__call__ = reset_and_run_grid
    interpreter.InterpretedFunction.__call__ = call_device_function
