"""The libraries that a script imports, found without running any of the user's code."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path


def library_imports(script: Path) -> list[ast.Import | ast.ImportFrom]:
    """The top-level imports of `script` and of the user's modules that it reaches, less those."""
    roots, files, found = (script.parent, Path.cwd()), [script], []
    for file in files:
        for statement in _imports(file):
            modules = list(_modules(statement))
            if isinstance(statement, ast.ImportFrom) and statement.level:
                local = _files(modules, (file.parents[statement.level - 1],))
            elif not (local := _files(modules, roots)) or modules[0] in sys.modules:
                found.append(statement)
                continue
            files += [path for path in dict.fromkeys(local) if path not in files]
    return found


def _imports(file: Path) -> Iterator[ast.Import | ast.ImportFrom]:
    try:
        body = ast.parse(file.read_bytes()).body
    except (SyntaxError, ValueError):  # The launch will report it.
        return
    for statement in body:
        if isinstance(statement, ast.Import):
            yield from (ast.Import([alias]) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield statement


def _modules(statement: ast.Import | ast.ImportFrom) -> Iterator[str]:
    """The dotted names that may be modules, the outermost first."""
    parent = [statement.module] if isinstance(statement, ast.ImportFrom) else []
    parents = [name for name in parent if name]
    yield from parents
    yield from (".".join([*parents, alias.name]) for alias in statement.names)


def _files(modules: list[str], roots: tuple[Path, ...]) -> list[Path]:
    stems = [root.joinpath(*module.split(".")) for root in roots for module in modules]
    paths = (path for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py"))
    return [path for path in paths if path.is_file()]
