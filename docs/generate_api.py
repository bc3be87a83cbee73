"""Generates docs/api.md from the docstrings. Run `python -m docs.generate_api` in the repository root."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

OUTPUT_PATH = Path(__file__).with_name("api.md")

# Each documented module, and its public names where the module has no __all__.
PUBLIC_MODULES = {
    "cpseg_fast": None,
    "cpseg_fast.engine.predict": ["Predictor", "Prediction"],
    "cpseg_fast.integrations": None,
    "cpseg_fast.compat.pycocotools": None,
    "cpseg_fast.compat.polarmask": ["MaskIOULoss", "distance2mask"],
    "cpseg_fast.compat.stardist": None,
}

INTRODUCTION = """\
# API reference

Generated from the docstrings by `python -m docs.generate_api`. [Conventions](conventions.md) has the rules
for all ops, and [ops/](ops/) the definitions and kernel designs. Each op with a kernel also has a plain
PyTorch implementation, `cpseg_fast.reference.<op>`, with the same parameters and no argument validation.

The examples assume `import cpseg_fast, torch, numpy as np`. `run_directory` is the path of a trained run.
"""


def iterate_public_objects(module_name: str) -> Iterator[tuple[str, Any]]:
    """Yield the name and object of each public function and class, each class followed by its members."""
    module = import_module(module_name)
    for name in PUBLIC_MODULES[module_name] or module.__all__:
        public_object = getattr(module, name)
        if callable(public_object):
            yield name, public_object
        if inspect.isclass(public_object):
            yield from _iterate_public_members(name, public_object)


def _iterate_public_members(class_name: str, public_class: type) -> Iterator[tuple[str, Any]]:
    for statement in _parse_definition(public_class).body:
        if isinstance(statement, ast.FunctionDef):
            is_private = statement.name.startswith("_") and statement.name != "__getitem__"
            if not is_private and not (ast.get_docstring(statement) or "").startswith("Internal:"):
                yield f"{class_name}.{statement.name}", getattr(public_class, statement.name)


def _parse_definition(public_object: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(public_object))).body[0]


def parse_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """Split a Google-style docstring into its description and its dedented sections, by title."""
    description, *parts = re.split(r"(?m)^([A-Z]\w+):\n", inspect.cleandoc(docstring))
    bodies = [textwrap.dedent(body).strip() for body in parts[1::2]]
    return description.strip(), dict(zip(parts[::2], bodies, strict=True))


def parse_entries(section: str) -> dict[str, str]:
    """Return the `name: text` entries of an Args, Attributes or Raises section."""
    entries = (entry.partition(":") for entry in re.split(r"\n(?=\S)", section))
    return {name: " ".join(text.split()) for name, _, text in entries}


def _format_signature(name: str, function: Any) -> str:
    """Format the signature from source, so that it does not depend on the Python or torch version."""
    definition = _parse_definition(function)
    definition.args.args = [
        argument for argument in definition.args.args if argument.arg not in ("self", "cls")
    ]
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.Name):  # Show the value of a named default.
            node.id = repr(inspect.unwrap(function).__globals__.get(node.id, node.id))
    signature = f"{name}({ast.unparse(definition.args)})"
    return "```text\n" + textwrap.fill(signature, 100, subsequent_indent="    ") + "\n```"


def _format_section(title: str, body: str) -> str:
    if title == "Example":
        return f"```pycon\n{body}\n```"
    if title in ("Args", "Attributes", "Raises"):
        items = [f"- `{name}`: {text}" for name, text in parse_entries(body).items()]
        return "\n".join([f"**{title}**\n", *items])
    return f"**{title}**\n\n{body}"


def _format_object(name: str, public_object: Any) -> str:
    description, sections = parse_docstring(public_object.__doc__ or "")
    blocks = [f"{'####' if '.' in name else '###'} `{name}`"]
    if inspect.isroutine(public_object):
        blocks.append(_format_signature(name, public_object))
    blocks += [description, *(_format_section(title, body) for title, body in sections.items())]
    return "\n\n".join(blocks)


def generate_page() -> str:
    """Return the Markdown text of the API reference."""
    blocks = [INTRODUCTION.strip()]
    for module_name in PUBLIC_MODULES:
        blocks.append(f"## `{module_name}`")
        blocks += [_format_object(name, item) for name, item in iterate_public_objects(module_name)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_page(), encoding="utf-8")
