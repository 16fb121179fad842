"""Turns a Python Worker's project into a JavaScript Worker that carries it."""

import json
import shutil
import tempfile
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from scripts.vendor import vendor
from scripts.workerd._bytecode import precompiled
from scripts.workerd._wrangler import node_modules

_SHIM = Path(__file__).with_name("shim")
_PYODIDE_FILES = ["pyodide.mjs", "pyodide.asm.mjs", "pyodide.asm.wasm", "python_stdlib.zip", "pyodide-lock.json"]
_ALL_BYTECODE = "**/*.pyc"
_MODULE_RULES = [
    {"type": kind, "globs": [f"**/*.{suffix}"], "fallthrough": True}
    for suffix, kind in {"js": "ESModule", "mjs": "ESModule", "json": "Text", "zip": "Data", "bin": "Data"}.items()
]


def lay_out(
    project: Path,
    config: Path,
    variables: Mapping[str, str],
    sources: Sequence[Path],
    requirements: Sequence[str],
    *,
    shortcuts: bool,
) -> None:
    """Create `project`, in which `wrangler dev` serves the Python Worker that `config` describes."""
    settings = tomllib.loads(config.read_text(encoding="utf-8"))
    main = config.parent / settings["main"]
    modules = project / "modules"
    shutil.copytree(_SHIM, modules)
    (modules / "pyodide").mkdir()
    for name in _PYODIDE_FILES:
        shutil.copyfile(node_modules() / "pyodide" / name, modules / "pyodide" / name)
    # As wrangler does, leave bytecode out unless the configuration lifts that default.
    bytecode = _ALL_BYTECODE not in settings.get("python_modules", {}).get("exclude", [_ALL_BYTECODE])
    files = _python_files(main, sources, requirements, bytecode and not shortcuts)
    if shortcuts:
        shutil.copy((cache := precompiled()) / "python_stdlib.zip", modules / "pyodide")
        files = _read(cache.rglob("*.pyc"), cache) | files
    (modules / "workflows.js").write_bytes(files["python_modules/workers/workflows.js"])
    # Not a zip file, which Pyodide would take a second to unpack.
    (modules / "app.bin").write_bytes(b"".join(files.values()))
    (modules / "app.json").write_text(json.dumps([(name, len(content)) for name, content in files.items()]))
    (modules / "index.mjs").write_text(_index_module(main, settings))
    (project / "wrangler.json").write_text(json.dumps(_javascript_settings(settings, variables)))


def _python_files(main: Path, sources: Sequence[Path], requirements: Sequence[str], bytecode: bool) -> dict[str, bytes]:
    files = _read(main.parent.rglob("*.py"), main.parent)
    with tempfile.TemporaryDirectory() as scratch:
        vendor(vendored := Path(scratch, "python_modules"), requirements, bytecode=bytecode)
        for source in [vendored, *sources]:
            inside = source.rglob("*") if source.is_dir() else [source]
            files |= _read((file for file in inside if file.suffix != ".pyc" or source is vendored), source.parent)
    return files


def _read(files: Iterable[Path], root: Path) -> dict[str, bytes]:
    return {file.relative_to(root).as_posix(): file.read_bytes() for file in files if not file.is_dir()}


def _index_module(main: Path, settings: Mapping[str, Any]) -> str:
    classes = sorted({workflow["class_name"] for workflow in settings.get("workflows", [])})
    objects = sorted({each["class_name"] for each in settings.get("durable_objects", {}).get("bindings", [])})
    lines = [
        'import { loadWorker } from "./entrypoints.mjs";',
        f"const worker = await loadWorker({json.dumps(main.stem)});",
        "export default worker.defaultClass();",
        *(f"export const {name} = worker.workflowClass({json.dumps(name)});" for name in classes),
        *(f"export const {name} = worker.durableObjectClass({json.dumps(name)});" for name in objects),
    ]
    return "\n".join(lines)


def _javascript_settings(settings: Mapping[str, Any], variables: Mapping[str, str]) -> dict[str, Any]:
    # With `secrets` declared, wrangler would let the caller's environment override `variables`.
    kept = {key: value for key, value in settings.items() if key not in ("build", "secrets")}
    return kept | {
        "main": "modules/index.mjs",
        "compatibility_flags": [flag for flag in settings.get("compatibility_flags", []) if "python" not in flag],
        "vars": {**settings.get("vars", {}), **variables},
        "no_bundle": True,
        "find_additional_modules": True,
        "rules": _MODULE_RULES,
    }
