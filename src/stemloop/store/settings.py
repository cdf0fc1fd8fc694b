"""Options from a YAML file, flags and `--set`, merged in that order."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from stemloop.config import C, validate
from stemloop.errors import InputError
from stemloop.records import Json
from stemloop.store.rows import read_text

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
    """`key=value`, with the value read as YAML."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"expected key=value, got {text!r}")
    try:
        parsed = yaml.load(value, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError):
        parsed = value
    # "Answer: briefly" is text, though YAML could read it as a mapping.
    return key.strip(), value if isinstance(parsed, dict) and value[0] != "{" else parsed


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


def resolve(kind: type[C], file: str | Path | None, options: Mapping[str, Any]) -> C:
    stored, origins = read_yaml(file) if file else ({}, {})
    given = merge({}, *(nested(key, value) for key, value in options.items()))
    for key, value in given.items():
        for name in [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key]:
            origins.pop(name, None)
    # A key with no value, such as a section whose lines are commented out, keeps its default.
    values = merge({}, *(nested(key, value) for key, value in stored.items()), given)
    return validate(
        kind,
        {k: v for k, v in values.items() if v is not None or k not in kind.model_fields},
        origins,
    )
