"""Compiles once what every start of a Worker would otherwise compile again."""

import shutil
import subprocess
from pathlib import Path

from scripts.bytecode import PYODIDE
from scripts.environment import cached_folder
from scripts.vendor import unpacked_wheels, vendor
from scripts.workerd._wrangler import NODE, node_modules

_IN_PYODIDE = """
const [pyodideModule, folder, program] = process.argv.slice(1);
const pyodide = await (await import(pyodideModule)).loadPyodide();
pyodide.mountNodeFS("/work", folder);
pyodide.FS.chdir("/work");
pyodide.runPython(program);
"""

# Only what these imports load is compiled, which is most of what a Worker loads of the standard library.
_COMPILE = """
import pathlib, py_compile, sys, zipfile

sys.dont_write_bytecode = True
sys.path.insert(0, "/work/python_modules")
import croniter, flarestep.core._execution, pydantic.main, pydantic.type_adapter, pyodide.http, zoneinfo
pydantic.TypeAdapter(int)

mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
with zipfile.ZipFile("python_stdlib.zip", "a") as library:
    for module in list(sys.modules.values()):
        path = getattr(module, "__file__", None) or ""
        name = path.partition(".zip/")[2]
        if name.endswith(".py") and name + "c" not in library.namelist():
            pathlib.Path("/tmp/module.py").write_bytes(library.read(name))
            py_compile.compile("/tmp/module.py", "/tmp/module.pyc", path, doraise=True, invalidation_mode=mode)
            library.write("/tmp/module.pyc", name + "c")
"""


def precompiled() -> Path:
    """A cached folder with Pyodide's standard library, bytecode included, and the bytecode of what is vendored.

    It outlives edits to the library: Python checks each module's bytecode against a hash of its source.
    """
    pyodide = node_modules() / "pyodide"

    def fill(folder: Path) -> None:
        shutil.copy(pyodide / "python_stdlib.zip", folder)
        vendor(folder / "python_modules")
        arguments = [pyodide / "pyodide.mjs", folder]
        subprocess.run([NODE, "--input-type=module", "--eval", _IN_PYODIDE, *arguments, _COMPILE], check=True)

    return cached_folder("bytecode", [PYODIDE, unpacked_wheels().name, _COMPILE], fill)
