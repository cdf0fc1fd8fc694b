"""Hashes of an environment's source code, for provenance.

No grade is trusted because of these: stored replies are always graded again. They tell when
episodes were played with other tools, and when a run's rewards were edited.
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
    players = [*env.tools.values(), env.episode, env.external_agent]
    return {
        "reward_code": _hash([*env.rewards.values(), env.episode], [env.weights, env.threshold]),
        "environment_code": _hash(players, [env.is_interactive and env.max_turns], without="score"),
    }


def _hash(things: Iterable[Any], settings: list[Any], without: str = "") -> str:
    texts = {text for thing in things for text in _describe(thing, without, set())}
    return hashlib.sha256(ascii([sorted(texts), settings]).encode()).hexdigest()


def _describe(thing: Any, without: str, seen: set[int]) -> Iterator[str]:
    """Installed code counts by its name, and the user's own by its text."""
    if id(thing) in seen or not (callable(thing) or isinstance(thing, Tool)):
        return
    seen.add(id(thing))
    parts: list[Any] = []
    held: Json = {}
    match thing:
        case partial():
            parts, held = [thing.func, *thing.args], thing.keywords
        case MethodType():
            parts = [thing.__func__, thing.__self__]
        case Tool():
            parts = [thing.bind]
        case type():
            members = (member for kind in thing.__mro__ for member in vars(kind).items())
            parts = [m for name, m in members if name != without and _is_users(m)]
        case FunctionType():
            texts = _source(thing, without) if _is_users(thing) else []
            yield from texts
            yield thing.__name__
            if not any("nonlocal " in text for text in texts):  # such a variable is a counter
                with suppress(ValueError):
                    held = dict(inspect.getclosurevars(thing).nonlocals)
            if not texts:
                parts, held = [v for v in held.values() if _is_users(v) or _wraps(v)], {}
        case _:
            parts = [type(thing), getattr(thing, "__wrapped__", None)]
            held = {k: v for k, v in getattr(thing, "__dict__", {}).items() if isinstance(v, str)}
    plain = {k: v for k, v in held.items() if isinstance(v, str | int | float)}
    yield from (ascii(item) for item in redact(plain).items())
    for part in [*parts, *held.values()]:
        yield from _describe(part, without, seen)


def _wraps(thing: Any) -> bool:
    return isinstance(thing, partial | MethodType) or hasattr(thing, "__wrapped__")


def _is_users(thing: Any) -> bool:
    return isinstance(thing, FunctionType) and not _is_installed(Path(thing.__code__.co_filename))


def _is_installed(file: Path) -> bool:
    libraries = Path(__file__).parent.parent, Path(sysconfig.get_path("stdlib"))
    in_packages = {"site-packages", "dist-packages"} & set(file.parts)
    return bool(in_packages) or any(file.is_relative_to(folder) for folder in libraries)


def _source(function: FunctionType, without: str) -> list[str]:
    """Its text, that of the definitions in its file that it uses, and the user's modules that
    those import. Comments don't count."""
    file, line = function.__code__.co_filename, function.__code__.co_firstlineno
    module = _parse(file)
    for node in ast.walk(module):
        if isinstance(node, ast.ClassDef):
            node.body = [each for each in node.body if getattr(each, "name", None) != without]
    used: list[ast.AST] = [node for node in ast.walk(module) if _starts_on(node, line)]
    owner = function.__qualname__.partition(".")[0]
    used += [top for top in module.body if isinstance(top, ast.ClassDef) and top.name == owner]
    imported_names = {name for node in ast.walk(module) for name in _imported(node)}
    defined = {top: _defines(top, imported_names) for top in module.body}
    for node in used:
        names = _globals_used(node) | {"*"}
        used += [top for top in module.body if top not in used and names & defined[top]]
    imported = {Path(file): used}
    for path in (todo := [Path(file)]):
        for other in _imports(imported[path], path) - imported.keys():
            imported[other] = [_parse(str(other))]
            todo.append(other)
    return [ast.unparse(node) for nodes in imported.values() for node in nodes]


def _parse(file: str) -> ast.Module:
    linecache.checkcache(file)
    with suppress(SyntaxError, ValueError):
        return ast.parse("".join(linecache.getlines(file)))  # which also knows a notebook's cells
    return ast.Module([], [])


def _starts_on(node: ast.AST, line: int) -> bool:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return False
    return line == min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _globals_used(node: ast.AST) -> set[str]:
    names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
    own = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    own |= {arg.arg for arg in ast.walk(node) if isinstance(arg, ast.arg)}
    own -= {name for each in ast.walk(node) if isinstance(each, ast.Global) for name in each.names}
    is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
    return {name.id for name in names} - (own if is_function else set())


def _defines(node: ast.AST, modules: set[str]) -> set[str]:
    """The names that a statement binds, or whose values it changes, as `X[1] = 2` does."""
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
    inner = (_defines(child, modules) for child in ast.iter_child_nodes(node))
    return _imported(node).union(*inner)


def _imported(node: ast.AST) -> set[str]:
    aliases = node.names if isinstance(node, ast.Import | ast.ImportFrom) else []
    return {(alias.asname or alias.name).partition(".")[0] for alias in aliases}


def _imports(nodes: list[ast.AST], file: Path) -> set[Path]:
    """The user's own files that these import."""
    found = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            roots = file.absolute().parents[level - 1 : level] if level else map(Path, sys.path)
            names = [package, *(f"{package}.{alias.name}" for alias in node.names)]
            stems = [root.joinpath(*name.split(".")) for root in roots for name in names if name]
            found |= {path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py")}
    return {path for path in found if path.is_file() and not _is_installed(path.absolute())}
