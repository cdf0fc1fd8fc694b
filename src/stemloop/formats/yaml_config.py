"""Reading a YAML config file, and the values of `--set key=value`."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from stemloop.errors import InputError
from stemloop.formats.readers import read_text
from stemloop.records import Json

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_VALUES = 10_000


class _Loader(yaml.SafeLoader):
    """Reads 1e-5 as a number, which YAML 1.1 does not."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_yaml(path: str | Path) -> tuple[Json, dict[str, str]]:
    """Read a config's values, and the file and line of each dotted key."""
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
    """Parse `key=value`. The value is text unless it is a number, a constant, a list or a map."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"expected key=value, got {text!r}")
    # Plain YAML would cut text at a # and read 12:30 as 750.
    number = r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
    if re.fullmatch(rf"{number}|(?i:true|false|null)|\[.*\]|\{{.*\}}|'.*'|\".*\"", value.strip()):
        with suppress(yaml.YAMLError, RecursionError, ValueError):
            return key.strip(), yaml.load(value, _Loader)
    return key.strip(), value
