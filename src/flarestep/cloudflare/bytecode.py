"""Compiles what a Worker loads from `python_modules/`. Run it as a program, with the Worker's version of Python.

Cloudflare gives the main module's import a second, and without bytecode half of that goes on compiling. The sources
go up too, so a runtime that cannot use the bytecode just ignores it.
"""

import py_compile
import sys
import warnings
from pathlib import Path

_VENDORED = Path("python_modules")
_LIBRARY = _VENDORED / "flarestep"

_NEVER_LOADED = (
    *(f"flarestep/{folder}/" for folder in ("cli", "histories", "runtime", "testing", "web")),
    *(f"pydantic/{part}" for part in ("v1/", "mypy.py")),
    "flarestep/cloudflare/bytecode.py",
    "tzdata/zoneinfo/",
)
_ROOM = 56 * 2**20  # an upload may have 64 MiB, and the Worker's own code needs some


def _modules_of(package: Path) -> list[Path]:
    found = package.rglob("*.py") if package.is_dir() else [package] * (package.suffix == ".py")
    paths = ((module, module.relative_to(_VENDORED).as_posix()) for module in found)
    return [module for module, path in paths if not path.startswith(_NEVER_LOADED) and "/tests/" not in path]


def _size_of(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _compile(modules: list[Path]) -> list[Path]:
    # Checked by hash, since an upload keeps no file times. A file that is no valid Python, such as a template, is left.
    mode = py_compile.PycInvalidationMode.CHECKED_HASH
    made = (py_compile.compile(str(module), invalidation_mode=mode, quiet=2) for module in modules)
    return [Path(file) for file in made if file is not None]


def _compile_vendored() -> None:
    if not _LIBRARY.is_dir():
        sys.exit(f"There is no {_LIBRARY} in {Path.cwd()}. Run `pywrangler sync` in the Worker's project first.")
    warnings.simplefilter("ignore", SyntaxWarning)  # they are about other people's code
    room = _ROOM - _size_of([file for file in _VENDORED.rglob("*") if file.is_file() and file.suffix != ".pyc"])
    packages = {package.name: _modules_of(package) for package in _VENDORED.iterdir()}
    for name, modules in sorted(packages.items(), key=lambda each: _size_of(each[1])):
        if (size := _size_of(compiled := _compile(modules))) <= room:
            room -= size
            continue
        for file in compiled:
            file.unlink()
        if compiled:
            print(f"The upload has no room for the bytecode of {name}, which will be slower to import.")


if __name__ == "__main__":
    _compile_vendored()
