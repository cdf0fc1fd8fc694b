"""Where a model came from."""

from pathlib import Path

from stemloop.errors import InputError
from stemloop.model.resolve import ModelSource, resolve_model
from stemloop.records import Json
from stemloop.utils.files import read_json


def lineage(source: ModelSource) -> Json:
    """The `runs` that made a model, the latest first, and the `origin` that they started from.

    The walk ends at a model that no run made, or whose folder has changed since it was used.
    """
    runs: list[Json] = []
    origin = {"name": source.name, "sha256": source.fingerprint}
    while (run := _run_of(origin)) and all(str(run) != seen["path"] for seen in runs):
        manifest = read_json(run / "manifest.json")
        step = read_json(Path(origin["name"]) / "state.json")["step"]
        inputs = manifest["inputs"]
        runs.append(
            {"kind": manifest["kind"], "path": str(run), "step": step, "data": inputs["data"]}
        )
        origin = inputs["model"]
    return {"runs": runs, "origin": origin}


def _run_of(model: Json) -> Path | None:
    folder = Path(model["name"])
    if not folder.is_absolute() or not (folder / "state.json").exists():
        return None
    run = folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent
    try:
        same = resolve_model(str(folder)).matches(model["sha256"])
    except InputError:
        return None
    return run if same and (run / "manifest.json").exists() else None
