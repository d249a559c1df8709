"""What the plugin's serving code uses of vLLM, read from its own source."""

import ast
from collections.abc import Iterator
from pathlib import Path

import vllm_tppad
from vllm_tppad.patching import Patch
from vllm_tppad.plugin import features, hooks

_SERVING = ("patches", "plugin", "runtime")


def all_patches() -> list[Patch]:
    listed = [*features.with_any_layout(), *features.with_uneven_layouts()]
    return [*hooks.patches, *(patch for feature in listed for patch in feature.patches)]


def imports() -> set[tuple[str, str]]:
    """Each module of vLLM with a name that we import from it, for types too."""
    found = set()
    for node in _nodes():
        if isinstance(node, ast.ImportFrom) and node.module and node.module.partition(".")[0] == "vllm":
            found |= {(node.module, alias.name) for alias in node.names}
    return found


def attribute_names() -> set[str]:
    """Whatever could name an attribute: after a dot, as a keyword of `replace`, or as text to override by."""
    names = set()
    for node in _nodes():
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.keyword) and node.arg:
            names.add(node.arg)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
            names.add(node.value)
    return names


def _nodes() -> Iterator[ast.AST]:
    for folder in _SERVING:
        for file in (Path(vllm_tppad.__file__).parent / folder).rglob("*.py"):
            yield from ast.walk(ast.parse(file.read_bytes()))
