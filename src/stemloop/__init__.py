"""Stemloop trains open models with SFT and GRPO, computing shared prefixes once.

The names in `__all__` and `stemloop.envs.retail.Shop` are the public Python API; no other is.
"""

import importlib
from typing import TYPE_CHECKING, Any

from stemloop.errors import InputError, RetryableError, StemloopError
from stemloop.records import Datum, Task, Trace

if TYPE_CHECKING:
    from stemloop.data.curate.curate import curate
    from stemloop.data.ingest.ingest import ingest
    from stemloop.data.tasks import tasks
    from stemloop.envs.env import Env
    from stemloop.envs.judge import Judge
    from stemloop.envs.mcp import mcp_tools
    from stemloop.evals.audit.audit import audit
    from stemloop.evals.evaluate import evaluate
    from stemloop.evals.gate import gate
    from stemloop.evals.leaderboard import leaderboard
    from stemloop.evals.score import score
    from stemloop.launchers.deploy import deploy
    from stemloop.launchers.launch import Job, job, launch
    from stemloop.launchers.plan.plan import plan
    from stemloop.recipes.demo import demo
    from stemloop.recipes.from_trl import convert
    from stemloop.recipes.grpo import grpo
    from stemloop.recipes.loop import loop
    from stemloop.recipes.sft import sft
    from stemloop.release.export import export
    from stemloop.release.promote import models, promote, rollback
    from stemloop.runs.run_dir import Run
    from stemloop.serving.serve import serve
    from stemloop.sessions.client import Session, connect, session
    from stemloop.ui.dashboard.dashboard import dashboard
    from stemloop.ui.report.report import report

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
    "Env": "envs.env",
    "Job": "launchers.launch",
    "Judge": "envs.judge",
    "Run": "runs.run_dir",
    "Session": "sessions.client",
    "audit": "evals.audit.audit",
    "connect": "sessions.client",
    "convert": "recipes.from_trl",
    "curate": "data.curate.curate",
    "dashboard": "ui.dashboard.dashboard",
    "demo": "recipes.demo",
    "deploy": "launchers.deploy",
    "evaluate": "evals.evaluate",
    "export": "release.export",
    "gate": "evals.gate",
    "grpo": "recipes.grpo",
    "ingest": "data.ingest.ingest",
    "job": "launchers.launch",
    "launch": "launchers.launch",
    "leaderboard": "evals.leaderboard",
    "loop": "recipes.loop",
    "mcp_tools": "envs.mcp",
    "models": "release.promote",
    "plan": "launchers.plan.plan",
    "promote": "release.promote",
    "report": "ui.report.report",
    "rollback": "release.promote",
    "score": "evals.score",
    "serve": "serving.serve",
    "session": "sessions.client",
    "sft": "recipes.sft",
    "tasks": "data.tasks",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stemloop' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stemloop.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
