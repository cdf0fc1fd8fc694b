"""`demo`: a short run on the bundled task."""

from pathlib import Path

from stemloop.options import GrpoOptions
from stemloop.recipes.grpo import grpo
from stemloop.runs.run_dir import Run

SETTINGS: GrpoOptions = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "env": "triage",
    "steps": 12,
    "prompts_per_step": 9,
    # Large groups still sample the rare tools, and cost little: equal replies are computed once.
    "group_size": 16,
    "lr": 2e-4,
    # Each batch pulls the model towards its own mix of tools; decay and low momentum damp that.
    "optim": {"schedule": "linear", "beta1": 0.5},
    "eval_every": 0,
}


def demo(*, out: str | Path | None = None, seed: int = 0) -> Run:
    """Train SmolLM2-135M-Instruct with GRPO to route customers' messages, in minutes on a CPU."""
    default = "runs/demo" if seed == 0 else f"runs/demo-{seed}"
    return grpo(**SETTINGS | {"out": out or default, "seed": seed})
