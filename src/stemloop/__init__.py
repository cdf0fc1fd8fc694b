"""Stemloop trains open models with SFT and GRPO, computing shared prefixes once.

The names in `__all__` and `stemloop.envs.retail.Shop` are the public Python API; no other is.
"""

import importlib
from typing import TYPE_CHECKING, Any

from stemloop.errors import InputError, RetryableError, StemloopError
from stemloop.records import Datum, Task, Trace

if TYPE_CHECKING:
    from stemloop.api.auditing import audit
    from stemloop.api.conversion import convert
    from stemloop.api.curation import curate
    from stemloop.api.deploying import deploy
    from stemloop.api.evaluation import evaluate
    from stemloop.api.exporting import export
    from stemloop.api.gating import gate, leaderboard
    from stemloop.api.generating import tasks
    from stemloop.api.ingestion import ingest
    from stemloop.api.launching import Job, job, launch
    from stemloop.api.pipeline import loop
    from stemloop.api.planning import plan
    from stemloop.api.promotion import models, promote, rollback
    from stemloop.api.reports import report
    from stemloop.api.scoring import score
    from stemloop.api.serving import serve
    from stemloop.api.sessions import Session, connect, session
    from stemloop.api.showcase import demo
    from stemloop.api.supervised import sft
    from stemloop.api.training import grpo
    from stemloop.api.viewing import dashboard
    from stemloop.envs.base import Env
    from stemloop.envs.judge import Judge
    from stemloop.envs.mcp import mcp_tools
    from stemloop.store.runs import Run

__version__ = "0.1.0"
__all__ = [
    "Datum",
    "Env",
    "InputError",
    "Job",
    "Judge",
    "RetryableError",
    "Run",
    "Session",
    "StemloopError",
    "Task",
    "Trace",
    "audit",
    "connect",
    "convert",
    "curate",
    "dashboard",
    "demo",
    "deploy",
    "evaluate",
    "export",
    "gate",
    "grpo",
    "ingest",
    "job",
    "launch",
    "leaderboard",
    "loop",
    "mcp_tools",
    "models",
    "plan",
    "promote",
    "report",
    "rollback",
    "score",
    "serve",
    "session",
    "sft",
    "tasks",
]

# Loaded on first use, which keeps `stemloop --help` quick.
_HOMES = {
    "Env": "envs.base",
    "Job": "api.launching",
    "Judge": "envs.judge",
    "Run": "store.runs",
    "Session": "api.sessions",
    "audit": "api.auditing",
    "connect": "api.sessions",
    "convert": "api.conversion",
    "curate": "api.curation",
    "dashboard": "api.viewing",
    "demo": "api.showcase",
    "deploy": "api.deploying",
    "evaluate": "api.evaluation",
    "export": "api.exporting",
    "gate": "api.gating",
    "grpo": "api.training",
    "ingest": "api.ingestion",
    "job": "api.launching",
    "launch": "api.launching",
    "leaderboard": "api.gating",
    "loop": "api.pipeline",
    "mcp_tools": "envs.mcp",
    "models": "api.promotion",
    "plan": "api.planning",
    "promote": "api.promotion",
    "report": "api.reports",
    "rollback": "api.promotion",
    "score": "api.scoring",
    "serve": "api.serving",
    "session": "api.sessions",
    "sft": "api.supervised",
    "tasks": "api.generating",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stemloop' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stemloop.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
