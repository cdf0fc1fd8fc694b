"""Hashes of an environment's source code, for provenance.

They tell when episodes were played with other tools, and when a run's rewards were edited. They
never make an old grade count: stored replies are always graded again.

The user's code is hashed by its text, without comments. Installed code, which includes Stemloop's,
is hashed only by function name, so an upgrade changes no hash. That makes the names of the built-in
rewards and tools part of a stored format, and a test pins them.
"""

import ast
import hashlib
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from stemloop.envs.env import Env
from stemloop.envs.tools import Tool
from stemloop.records import Json
from stemloop.utils.secrets import redact


def hash_sources(env: Env) -> Json:
    """One hash for the code that scores episodes, and one for the code that plays them."""
    players = [*env.tools.values(), env.episode, env.external_agent]
    return {
        "reward_code": _hash([*env.rewards.values(), env.episode], [env.weights, env.threshold]),
        "environment_code": _hash(players, [env.is_interactive and env.max_turns], skip="score"),
    }


def _hash(things: Iterable[Any], settings: list[Any], skip: str = "") -> str:
    texts = {text for thing in things for text in _fingerprints(thing, skip, set())}
    return hashlib.sha256(ascii([sorted(texts), settings]).encode()).hexdigest()


def _fingerprints(thing: Any, skip: str, seen: set[int]) -> Iterator[str]:
    """Texts that identify a callable: its source or name, and the plain values bound to it."""
    if id(thing) in seen or not (callable(thing) or isinstance(thing, Tool)):
        return
    seen.add(id(thing))
    parts: list[Any] = []
    bound: Json = {}
    match thing:
        case partial():
            parts, bound = [thing.func, *thing.args], thing.keywords
        case MethodType():
            parts = [thing.__func__, thing.__self__]
        case Tool():
            parts = [thing.bind]
        case type():
            members = (member for kind in thing.__mro__ for member in vars(kind).items())
            parts = [m for name, m in members if name != skip and _is_user_function(m)]
        case FunctionType():
            texts = _used_source(thing, skip) if _is_user_function(thing) else []
            yield from texts
            yield thing.__name__
            if not any("nonlocal " in text for text in texts):  # those variables change
                with suppress(ValueError):
                    bound = dict(inspect.getclosurevars(thing).nonlocals)
            if not texts:
                parts = [v for v in bound.values() if _is_user_function(v) or _is_wrapper(v)]
                bound = {}
        case _:
            parts = [type(thing), getattr(thing, "__wrapped__", None)]
            bound = {k: v for k, v in getattr(thing, "__dict__", {}).items() if isinstance(v, str)}
    plain = {k: v for k, v in bound.items() if isinstance(v, str | int | float)}
    yield from (ascii(item) for item in redact(plain).items())
    for part in [*parts, *bound.values()]:
        yield from _fingerprints(part, skip, seen)


def _is_wrapper(thing: Any) -> bool:
    return isinstance(thing, partial | MethodType) or hasattr(thing, "__wrapped__")


def _is_user_function(thing: Any) -> bool:
    return isinstance(thing, FunctionType) and not _is_installed(Path(thing.__code__.co_filename))


def _is_installed(file: Path) -> bool:
    libraries = Path(__file__).parent.parent, Path(sysconfig.get_path("stdlib"))
    in_packages = {"site-packages", "dist-packages"} & set(file.parts)
    return bool(in_packages) or any(file.is_relative_to(folder) for folder in libraries)


def _used_source(function: FunctionType, skip: str) -> list[str]:
    """The function's source, the definitions that it uses, and the user's modules they import."""
    file, line = function.__code__.co_filename, function.__code__.co_firstlineno
    module = _parse(file)
    for node in ast.walk(module):
        if isinstance(node, ast.ClassDef):
            node.body = [each for each in node.body if getattr(each, "name", None) != skip]
    used: list[ast.AST] = [node for node in ast.walk(module) if _starts_on(node, line)]
    owner = function.__qualname__.partition(".")[0]
    used += [top for top in module.body if isinstance(top, ast.ClassDef) and top.name == owner]
    imported_names = {name for node in ast.walk(module) for name in _names_imported(node)}
    defined = {top: _names_defined(top, imported_names) for top in module.body}
    for node in used:
        names = _globals_used(node) | {"*"}
        used += [top for top in module.body if top not in used and names & defined[top]]
    imported = {Path(file): used}
    for path in (todo := [Path(file)]):
        for other in _imported_files(imported[path], path) - imported.keys():
            imported[other] = [_parse(str(other))]
            todo.append(other)
    return [ast.unparse(node) for nodes in imported.values() for node in nodes]


def _parse(file: str) -> ast.Module:
    linecache.checkcache(file)
    with suppress(SyntaxError, ValueError):
        return ast.parse("".join(linecache.getlines(file)))  # linecache also has notebook cells
    return ast.Module([], [])


def _starts_on(node: ast.AST, line: int) -> bool:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return False
    return line == min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _globals_used(node: ast.AST) -> set[str]:
    names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
    local = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    local |= {arg.arg for arg in ast.walk(node) if isinstance(arg, ast.arg)}
    local -= {name for n in ast.walk(node) if isinstance(n, ast.Global) for name in n.names}
    is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
    return {name.id for name in names} - (local if is_function else set())


def _names_defined(node: ast.AST, modules: set[str]) -> set[str]:
    """The names that a statement binds or modifies, as `X[1] = 2` modifies X."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return {node.name}
        case ast.Name(ctx=ast.Store()):
            return {node.id}
        case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            return _globals_used(node.value)
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
            return _globals_used(owner) - modules
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            return set()
    inner = (_names_defined(child, modules) for child in ast.iter_child_nodes(node))
    return _names_imported(node).union(*inner)


def _names_imported(node: ast.AST) -> set[str]:
    aliases = node.names if isinstance(node, ast.Import | ast.ImportFrom) else []
    return {(alias.asname or alias.name).partition(".")[0] for alias in aliases}


def _imported_files(nodes: list[ast.AST], file: Path) -> set[Path]:
    """The user's files that these statements import."""
    found = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            roots = file.absolute().parents[level - 1 : level] if level else map(Path, sys.path)
            names = [package, *(f"{package}.{alias.name}".lstrip(".") for alias in node.names)]
            # Skipped by name, since sys.path may hold another checkout of Stemloop.
            names = [name for name in names if level or name.partition(".")[0] != "stemloop"]
            stems = [root.joinpath(*name.split(".")) for root in roots for name in names if name]
            found |= {path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py")}
    return {path for path in found if path.is_file() and not _is_installed(path.absolute())}
