"""The user's Python files that a job's code needs, found without running it."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from stemloop.envs.user_code import enclosing_packages

Import = tuple[int, list[str]]  # a name's number of leading dots, and its parts


def imported_files(imports: Iterable[Import], module: Path, home: Path) -> Iterator[Path]:
    """The files that a module imports from its own package, or from the working folder.

    `home` is the folder of the file that the config names. The search follows `user_code`.
    """
    packages = enclosing_packages(home)
    root = packages[-1].parent if packages else Path.cwd().resolve()
    for level, parts in imports:
        if level:
            yield from (package / "__init__.py" for package in enclosing_packages(module.parent))
        path = module.joinpath(*[".."] * level).resolve() if level else root
        for part in parts:
            path = path / part
            yield from filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))


def top_level_imports(imports: Iterable[Import]) -> set[str]:
    """The first name of each import, as `lib` in `import lib.deep` and `from .lib import deep`."""
    return {parts[0] for level, parts in imports if level <= 1}


def imports_of(module: Path) -> Iterator[Import]:
    try:
        nodes = list(ast.walk(ast.parse(module.read_bytes())))
    except (SyntaxError, ValueError):  # a neighbour that may never be imported
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = node.module.split(".") if node.module else []
            yield from ((node.level, [*start, alias.name]) for alias in node.names)
