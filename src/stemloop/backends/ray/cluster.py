"""Join a Ray cluster, or start a local one that lasts as long as the run."""

import functools
import logging
import os
import secrets
import site
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stemloop.errors import InputError, first_line, require
from stemloop.model.config import RAY_TELEMETRY_OFF

OBJECT_STORE_BYTES = 2**28  # more than this spills to disk


@contextmanager
def _set_env(variables: Mapping[str, str]) -> Iterator[None]:
    """Ray reads its settings from this process's variables, and hands them to its children."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@functools.cache
def _auth_token() -> str:
    return secrets.token_hex(32)  # one per process, because Ray keeps the first that it reads


@contextmanager
def connect_to_ray(address: str | None) -> Iterator[None]:
    """A program that has called `ray.init` itself keeps its connection."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(_set_env({"RAY_USAGE_STATS_ENABLED": "0"}))
        if address := address or os.environ.get("RAY_ADDRESS"):
            _join(stack, address)
        else:
            _start(stack)
        yield


def _init(stack: ExitStack, address: str, **options: Any) -> None:
    ray = require("ray", "ray", "backend.kind=ray")
    stack.callback(ray.shutdown)
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)


def _join(stack: ExitStack, address: str) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in address or not host or not port.isdecimal()):
        raise InputError(
            f"backend.address is {address}: run on a node of the cluster and give auto or "
            "HOST:PORT of its head. From elsewhere, use stemloop launch ray"
        )
    try:
        if address != "auto":  # Ray would keep trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        _init(stack, address)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"can't join the Ray cluster {address}: {first_line(error)}") from error


def telemetry_off_env(home: Path) -> dict[str, str]:
    """Return the variables that keep a head node on this machine. `home` is a scratch folder.

    Even with usage statistics off, a head node queries three clouds' metadata addresses,
    unless its HOME holds a cluster config.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        **RAY_TELEMETRY_OFF,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes Ray bind to loopback, on Linux too
    }


def _start(stack: ExitStack) -> None:
    home = Path(stack.enter_context(TemporaryDirectory(prefix="stemloop-")))
    variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _auth_token()} | dict(os.environ)
    variables |= telemetry_off_env(home) | {"PYTHONUSERBASE": site.getuserbase()}
    runtime_env = {"env_vars": {"HOME": str(Path.home())}}  # actors need the real model cache
    with _set_env(variables):
        _init(
            stack,
            "local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            runtime_env=runtime_env,
        )
