"""Options from a YAML file, flags and `--set`, merged in that order."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from stemloop.config.checking import C, validate
from stemloop.config.training import PRESETS, AlgoConfig
from stemloop.errors import InputError
from stemloop.records import Json
from stemloop.store.rows import read_text
from stemloop.store.secrets import HIDDEN, remember

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_VALUES = 10_000


class _Loader(yaml.SafeLoader):
    """Reads 1e-5 as a number, which YAML 1.1 does not."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_yaml(path: str | Path) -> tuple[Json, dict[str, str]]:
    """A file's keys and values, and the file and line of each dotted key."""
    text = read_text(Path(path).expanduser(), MAX_CONFIG_BYTES)
    try:
        origins = _origins(yaml.compose(text, _Loader), path)
        values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML, or nested too deeply") from error
    if not isinstance(values, dict | None):
        raise InputError(f"{path}: a config holds lines of the form `key: value`")
    return {str(key): value for key, value in (values or {}).items()}, origins


def _origins(root: yaml.Node | None, path: str | Path) -> dict[str, str]:
    origins: dict[str, str] = {}
    todo = [("", root)]
    for prefix, node in todo:
        if len(todo) > MAX_CONFIG_VALUES:  # aliases can multiply without end
            raise InputError(f"{path} has more than {MAX_CONFIG_VALUES} values, the limit")
        if isinstance(node, yaml.SequenceNode):
            todo += [(f"{prefix}{i}.", item) for i, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                name, where = f"{prefix}{key.value}", f"{path}, line {key.start_mark.line + 1}"
                if name in origins:
                    raise InputError(f"{where}: {name} is set twice")
                origins[name] = where
                todo.append((f"{name}.", value))
    return origins


def parse_assignment(text: str) -> tuple[str, Any]:
    """`key=value`. The value is text unless all of it is a number, a constant, a list or a map."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"expected key=value, got {text!r}")
    # Left to itself, YAML would cut text at a # and read 12:30 as 750.
    number = r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
    if re.fullmatch(rf"{number}|(?i:true|false|null)|\[.*\]|\{{.*\}}|'.*'|\".*\"", value.strip()):
        with suppress(yaml.YAMLError, RecursionError, ValueError):
            return key.strip(), yaml.load(value, _Loader)
    return key.strip(), value


def nested(key: str, value: Any) -> Json:
    """a.b=1 as {"a": {"b": 1}}. Only the first dot divides: rewards.my.py:fn names a file."""
    section, dot, rest = key.partition(".")
    return {section: {rest: value} if dot else value}


def merge(base: Mapping[str, Any], *layers: Mapping[str, Any]) -> Json:
    merged = dict(base)
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = {**merged[key], **value} if both else value
    return merged


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every value at any depth, with its dotted key."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{key}.{name}")
    else:
        yield key.removeprefix("."), value


def resolve(kind: type[C], file: str | Path | None, options: Mapping[str, Any]) -> C:
    stored, origins = read_yaml(file) if file else ({}, {})
    given = merge({}, *(nested(key, value) for key, value in options.items()))
    for key, value in given.items():
        for name in [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key]:
            origins.pop(name, None)
    stored = merge({}, *(nested(key, value) for key, value in stored.items()))
    if isinstance(given.get("algo"), dict) and "preset" in given["algo"]:
        stored["algo"] = _own_choices(stored.get("algo"))
    if "job" not in kind.model_fields:
        stored.pop("job", None)  # `launch` reads it; the same file runs here as it is
    values = merge(stored, given)
    remember(values)
    for name, item in leaves(values):
        if isinstance(item, str) and HIDDEN in item:
            raise InputError(f"{file}: {name} is a secret and was not stored; pass it again")
    # A key with no value, such as a section whose lines are commented out, keeps its default.
    kept = {k: v for k, v in values.items() if v is not None or k not in kind.model_fields}
    return validate(kind, kept, origins)


def _own_choices(algo: Any) -> Any:
    """A run's config spells its preset out. Those values must not override another preset."""
    if not isinstance(algo, dict) or str(algo.get("preset")) not in PRESETS:
        return algo
    implied = AlgoConfig(preset=algo["preset"]).model_dump()
    return {key: value for key, value in algo.items() if implied.get(key) != value}
