"""Verification, installation and removal of replacements for another library's functions."""

import ast
import functools
import hashlib
import inspect
import pkgutil
import textwrap
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from types import CodeType
from typing import Any, Self

# Guards the attributes of the patched libraries and the state of each PatchDefinition.
_lock = threading.Lock()


@dataclass(eq=False)
class PatchDefinition:
    """The functions of one library that a patch depends on, named as `module:attribute.path`.

    Attributes:
        library: The name of the library's top-level package.
        tested_versions: The releases whose functions have the `fingerprints`.
        fingerprints: The `compute_fingerprint` of each function that is replaced, or whose behavior a
            replacement reproduces.
        replacements: Called in place of each function, with the original function as the first argument.
        originals: The replaced functions. Empty unless the replacements are installed.
        handles: The patches that have not been removed.
    """

    library: str
    tested_versions: str
    fingerprints: Mapping[str, str]
    replacements: Mapping[str, Callable[..., Any]]
    originals: dict[str, Callable[..., Any]] = field(default_factory=dict)
    handles: set["Patch"] = field(default_factory=set)


class Patch:
    """An applied patch. As a context manager, it removes itself on exit.

    A patch affects the whole process. If a library is patched several times, its functions are restored when
    the last patch is removed.

    Example:
        >>> with cpseg_fast.integrations.patch_torchvision() as patch:
        ...     type(patch).__name__
        'Patch'
    """

    def __init__(self, definition: PatchDefinition) -> None:
        self._definition = definition
        library = import_module(definition.library)
        with _lock:
            if not definition.handles:
                _verify_functions(definition, library.__version__)
                for name, replacement in definition.replacements.items():
                    definition.originals[name] = pkgutil.resolve_name(name)
                    _set_function(name, _bind_original(replacement, definition.originals[name]))
            definition.handles.add(self)

    def remove(self) -> None:
        """Restore the library's functions, unless another patch of it is active. Further calls do nothing.

        Example:
            >>> patch = cpseg_fast.integrations.patch_torchvision()
            >>> patch.remove()
        """
        with _lock:
            self._definition.handles.discard(self)
            while self._definition.originals and not self._definition.handles:
                _set_function(*self._definition.originals.popitem())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def compute_fingerprint(name: str) -> str | None:
    """Hash the source of function `name`, ignoring its docstring, comments and formatting.

    Returns None if `name` does not exist or is not a Python function with available source.
    """
    try:
        # Given the function instead of its code, getsource would look through another library's wrapper.
        return _hash_source(pkgutil.resolve_name(name).__code__)
    except (AttributeError, ImportError, OSError, SyntaxError, TypeError):
        return None


@functools.cache
def _hash_source(code: CodeType) -> str:
    definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    if isinstance(definition, ast.FunctionDef) and ast.get_docstring(definition) is not None:
        del definition.body[0]
    return hashlib.sha256(ast.unparse(definition).encode()).hexdigest()[:16]


def _verify_functions(definition: PatchDefinition, installed_version: str) -> None:
    unknown_names = [
        name.replace(":", ".")
        for name, fingerprint in definition.fingerprints.items()
        if compute_fingerprint(name) != fingerprint
    ]
    if unknown_names:
        raise RuntimeError(
            f"cannot patch {definition.library} {installed_version}: the patch is tested with "
            f"{definition.library} {definition.tested_versions}, and these functions are missing, changed or "
            f"already replaced: {', '.join(unknown_names)}. Nothing was patched; install a tested version"
        )


def _set_function(name: str, function: Callable[..., Any]) -> None:
    owner_name, _, attribute = name.replace(":", ".").rpartition(".")
    setattr(pkgutil.resolve_name(owner_name), attribute, function)


def _bind_original(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function with the signature of `original`. Unlike a partial, it also binds as a method."""

    @functools.wraps(original)
    def call_replacement(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    vars(call_replacement)["__prepare_scriptable__"] = lambda: original  # torch.jit.script compiles this.
    return call_replacement
