"""A model's lineage: the chain of runs that produced it."""

from pathlib import Path

from stemloop.errors import InputError
from stemloop.model.resolve import ModelSource, resolve_model
from stemloop.records import Json
from stemloop.runs.run_dir import Manifest, run_of_model
from stemloop.utils.files import read_json


def read_lineage(source: ModelSource) -> Json:
    """The `runs` that made a model, the latest first, and the `origin` that they started from.

    The walk ends at a model that no run made, or whose folder has changed since it was used.
    """
    runs: list[Json] = []
    origin = {"name": source.name, "sha256": source.fingerprint}
    while (run := _run_of(origin)) and all(str(run) != seen["path"] for seen in runs):
        manifest = Manifest.read(run)
        step = read_json(Path(origin["name"]) / "state.json")["step"]
        data, origin = manifest.inputs["data"], manifest.inputs["model"]
        runs.append({"kind": manifest.kind, "path": str(run), "step": step, "data": data})
    return {"runs": runs, "origin": origin}


def _run_of(model: Json) -> Path | None:
    folder = Path(model["name"])
    if not folder.is_absolute() or not (run := run_of_model(folder)):
        return None
    try:
        return run if resolve_model(folder).matches(model["sha256"]) else None
    except InputError:
        return None
