"""Keeping secrets out of a job's bundle and manifest."""

import os
import re
from pathlib import Path

from stemloop.config_loader import leaves
from stemloop.errors import InputError
from stemloop.launchers.config import LaunchConfig
from stemloop.records import Json
from stemloop.utils.secret_patterns import has_known_key
from stemloop.utils.secrets import HIDDEN, redact

FIX = "pass it through job.secrets"
_PRIVATE_NAMES = re.compile(
    r"\..*|.*\.(pem|key|p12|pfx|jks|env)|id_(rsa|dsa|ecdsa|ed25519)|kubeconfig|token"
    r"|(credentials?|secrets?)(\.(json|ya?ml|toml|ini|txt))?",
    re.IGNORECASE,
)


def is_private_file(file: Path) -> bool:
    return any(_PRIVATE_NAMES.fullmatch(name) for name in (file.name, file.resolve().name))


def check_code(file: Path) -> None:
    """Refuse code that holds a key in a well-known format, or a secret of this process."""
    hidden = redact(dict(os.environ))
    known = [v for name, v in os.environ.items() if hidden[name] == HIDDEN and len(v) >= 16]
    for number, line in enumerate(file.read_text("utf-8", "replace").split("\n"), 1):
        if has_known_key(line) or any(value in line for value in known):
            raise InputError(f"{file}, line {number} holds a key, and would be uploaded: {FIX}")


def check_options(values: Json, job: LaunchConfig) -> None:
    """Refuse a config that holds a secret."""
    # The keys of job.secrets look like the names of secrets, so check only this section's values.
    references = {"job": job.model_dump(exclude={"variables"})}
    exposed = [key for key, value in leaves(references) if redact(value) != value]
    plain = values | {"job": {"variables": job.variables}}
    pairs = zip(leaves(plain), leaves(redact(plain)), strict=True)
    exposed += [key for (key, value), (_, shown) in pairs if str(value) != str(shown)]
    if exposed:
        raise InputError(f"{exposed[0]} holds a secret, which others could read in the job: {FIX}")
