"""Weights & Biases. It gets what we log, and nothing about the machine, the code or the console."""

import os
from pathlib import Path

from wandb import Settings, Table, init

from stemloop.records import Json
from stemloop.runs.trackers.base import REDONE_TAG, RunInfo, RunStatus, TrackerState, scalars


class Adapter:
    def __init__(self, run_info: RunInfo, state: TrackerState) -> None:
        settings = Settings(
            console="off",
            disable_code=True,
            disable_git=True,
            save_code=False,
            silent=True,
            host="stemloop",
            x_disable_machine_info=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self.run = init(
            id=state.id,
            resume="allow",
            reinit="finish_previous",
            name=run_info.name,
            project=run_info.project or os.environ.get("WANDB_PROJECT") or "stemloop",
            dir=run_info.folder,
            config=run_info.params,
            allow_val_change=True,
            settings=settings,
        )
        # W&B's own step can't take a second row, and a step's evaluation comes after its training.
        self.run.define_metric("*", step_metric="step")
        if state.redone:
            self.run.summary[REDONE_TAG] = ", ".join(state.redone)

    def log_metrics(self, rows: list[Json]) -> None:
        for row in rows:
            self.run.log({"step": row["step"], **scalars(row)})

    def log_samples(self, phase: str, step: int, samples: list[Json]) -> None:
        table = Table(columns=[*samples[0]], data=[[*s.values()] for s in samples])
        self.run.log({"step": step, f"{phase}/samples": table})

    def log_model(self, folder: Path) -> None:
        self.run.log_artifact(str(folder), name=f"model-{self.run.id}", type="model")

    def close(self, status: RunStatus) -> None:
        self.run.finish(exit_code=int(status != "FINISHED"))
