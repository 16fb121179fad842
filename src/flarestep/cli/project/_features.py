"""Finds where a Worker's source uses a feature that needs the coordinator, or that no Worker has."""

import ast
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

_CLASSES = ("Limit", "Debounce")
_METHODS = ("continue_as_new", "send_or_start")
SHARED_FEATURES = (*_CLASSES, *_METHODS, "publish")
_NOT_THE_PROJECTS = ("python_modules", "node_modules", "site-packages")


def first_use(folder: Path, features: Collection[str]) -> str | None:
    """The feature and its place, in the files that wrangler would upload from the main module's folder."""
    for path in sorted(folder.rglob("*.py")):
        if not any(part.startswith(".") or part in _NOT_THE_PROJECTS for part in path.relative_to(folder).parts):
            with suppress(SyntaxError, ValueError):  # the Worker's Python may be newer than this one
                for feature, line in _uses(ast.parse(path.read_bytes())):
                    if feature in features:
                        return f"{feature} ({path}, line {line})"
    return None


def _uses(tree: ast.AST) -> Iterator[tuple[str, int]]:
    """Other libraries have some of these names too, so those count only where they are plainly flarestep's."""
    nodes = list(ast.walk(tree))
    ours: dict[str, str] = {}
    for node in nodes:
        match node:
            case ast.ImportFrom(module="flarestep"):
                ours |= {alias.asname or alias.name: alias.name for alias in node.names}
            case ast.Import():
                modules = (alias.asname or alias.name for alias in node.names if alias.name == "flarestep")
                names = (*_CLASSES, "Context", "current_step", "workflow")
                ours |= {f"{module}.{name}": name for module in modules for name in names}

    def meaning(node: ast.expr | None) -> str | None:
        return None if node is None else ours.get(ast.unparse(node))

    contexts = {node.arg for node in nodes if isinstance(node, ast.arg) and meaning(node.annotation) == "Context"}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(called)) if meaning(called) == "current_step":
                contexts.add(name)
            case ast.AsyncFunctionDef(args=ast.arguments(args=[first, *_]), decorator_list=decorators):
                if any(meaning(getattr(each, "func", each)) == "workflow" for each in decorators):
                    contexts.add(first.arg)
    for node in nodes:
        match node:
            case ast.Call(func=ast.Attribute(attr=method)) if method in _METHODS:
                yield method, node.lineno
            case ast.Call(func=ast.Attribute(ast.Name(name), "publish" | "transaction" as method)) if name in contexts:
                yield method, node.lineno
            case ast.Call(func=ast.Attribute(ast.Call(inner), "publish")) if meaning(inner) == "current_step":
                yield "publish", node.lineno
            case ast.Call(func=called) if (feature := meaning(called)) in _CLASSES:
                yield str(feature), node.lineno
