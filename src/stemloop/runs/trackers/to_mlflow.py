"""The MLflow adapter. It keeps within MLflow's limits, and Azure ML's tighter ones."""

import os
import time
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from stemloop.records import Json
from stemloop.runs.rollouts import PHASES
from stemloop.runs.trackers.base import (
    REDONE_TAG,
    RunInfo,
    RunStatus,
    TrackerState,
    safe_name,
    scalars,
)
from stemloop.utils.files import to_json

ID_TAG = "stemloop.id"  # the tag that ties MLflow's run to a run folder
PARAMS_PER_BATCH, METRICS_PER_BATCH, VALUE_CHARS = 100, 250, 6000
AZURE_NAMES, AZURE_PARAMS, AZURE_VALUE_CHARS = 50, 200, 500
# Azure ML allows few metric names. These always get one, and reward components share the rest.
AZURE_RESERVED = {
    *(f"{p}/{k}" for p in PHASES for k in ("n", "loss", "reward", "pass_rate", "truncated")),
    *(f"{p}/{k}" for p in PHASES for k in ("errors", "turns", "reply_tokens")),
    *(f"train/{k}" for k in ("grad_norm", "lr", "entropy", "kl", "logprob_gap", "staleness")),
    *(f"train/{k}" for k in ("all_right", "mixed", "all_wrong", "step_seconds")),
    "eval/reward_low",
    "eval/reward_high",
}


class Adapter:
    def __init__(self, run_info: RunInfo, state: TrackerState) -> None:
        self.client = MlflowClient()
        on_azure = self.client.tracking_uri.startswith("azureml:")
        self.azure = on_azure or "AZUREML_RUN_ID" in os.environ
        run = self._find_run(state) or self._create_run(run_info, state)
        self.id = state.run_id = run.info.run_id
        self.is_external = self.id == os.environ.get("MLFLOW_RUN_ID")  # its creator will end it
        self.names = AZURE_RESERVED | set(run.data.metrics)
        if not self.is_external and run.info.status != "RUNNING":
            self.client.update_run(self.id, status="RUNNING")
        self._log_params(run_info.params, run.data.params)
        if state.redone:
            self.client.set_tag(self.id, REDONE_TAG, ", ".join(state.redone))
        # Ask the server what it has, since a request that timed out may still have arrived.
        logged = {p: self.client.get_metric_history(self.id, f"{p}/n") for p in PHASES}
        state.metrics = {p: max(m.step for m in found) for p, found in logged.items() if found}

    def _find_run(self, state: TrackerState) -> Any:
        try:
            run = self.client.get_run(state.run_id) if state.run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _create_run(self, run_info: RunInfo, state: TrackerState) -> Any:
        state.samples, state.model, state.redone, tags = {}, None, [], {ID_TAG: state.id}
        if given := os.environ.get("MLFLOW_RUN_ID"):  # the run of the job that we are in
            run = self.client.get_run(given)
            if run.data.tags.get(ID_TAG, state.id) == state.id:
                self.client.set_tag(given, ID_TAG, state.id)
                return run
            experiment, tags["mlflow.parentRunId"] = run.info.experiment_id, given
        else:
            experiment = self._experiment(run_info.project)
        made = self.client.search_runs([experiment], f"tags.`{ID_TAG}` = '{state.id}'")
        return made[0] if made else self.client.create_run(experiment, None, tags, run_info.name)

    def _experiment(self, name: str | None) -> str:
        if not name and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return given
        name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "stemloop"
        found = self.client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self.client.create_experiment(name))

    def _log_params(self, params: Json, logged: dict[str, str]) -> None:
        """A parameter can be written once, so what a resume changes goes into a tag."""
        chars = AZURE_VALUE_CHARS if self.azure else VALUE_CHARS
        texts = {
            safe_name(k): (v if isinstance(v, str) else to_json(v))[:chars]
            for k, v in params.items()
        }
        new = [key for key in texts if key not in logged]
        if self.azure:  # these sections have no bound, so they come last
            new.sort(key=lambda key: key.startswith(("env_args.", "template_args.", "rewards.")))
            del new[max(AZURE_PARAMS - len(logged), 0) :]
        for start in range(0, len(new), PARAMS_PER_BATCH):
            batch = [Param(key, texts[key]) for key in new[start : start + PARAMS_PER_BATCH]]
            self.client.log_batch(self.id, params=batch)
        if changed := {key: text for key, text in texts.items() if logged.get(key, text) != text}:
            self.client.set_tag(self.id, "stemloop.resumed_with", to_json(changed)[:chars])

    def log_metrics(self, rows: list[Json]) -> None:
        """A row stays in one request, if it fits, so that it arrives whole or not at all."""
        now, batch = int(time.time() * 1000), list[Metric]()
        for row in rows:
            values = {name: x for name, x in scalars(row).items() if self._has_room(name)}
            if len(batch) + len(values) > METRICS_PER_BATCH:
                self._send(batch)
                batch = []
            # PHASE/n goes last, since it marks the row as logged.
            names = sorted(values, key=lambda name: name == f"{row['phase']}/n")
            batch += [Metric(name, values[name], now, row["step"]) for name in names]
        self._send(batch)

    def _has_room(self, name: str) -> bool:
        if "/rewards/" in name and len(self.names) < AZURE_NAMES:
            self.names.add(name)
        return not self.azure or name in self.names

    def _send(self, metrics: list[Metric]) -> None:
        for start in range(0, len(metrics), METRICS_PER_BATCH):
            self.client.log_batch(self.id, metrics=metrics[start : start + METRICS_PER_BATCH])

    def log_samples(self, phase: str, step: int, samples: list[Json]) -> None:
        self.client.log_text(self.id, to_json(samples, 2), f"rollouts/{phase}-{step:06}.json")

    def log_model(self, folder: Path) -> None:
        self.client.log_artifacts(self.id, str(folder), "model")

    def close(self, status: RunStatus) -> None:
        if not self.is_external:
            self.client.set_terminated(self.id, status)
