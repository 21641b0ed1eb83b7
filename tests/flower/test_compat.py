import ast
from pathlib import Path

from flower_dsgdam.flower import compat

PUBLIC_MODULES = {
    "flwr.app",
    "flwr.clientapp",
    "flwr.common",
    "flwr.serverapp",
    "flwr.serverapp.strategy",
}


def iter_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_only_compat_imports_flwr_internals():
    importers = {
        path.name
        for path in Path(compat.__file__).parent.rglob("*.py")
        for module in iter_imported_modules(path)
        if module.split(".")[0] == "flwr" and module not in PUBLIC_MODULES
    }
    assert importers == {"compat.py"}
