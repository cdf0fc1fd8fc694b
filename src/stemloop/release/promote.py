"""`promote`, `rollback` and `models`."""

import filecmp
import json
import logging
import shutil
from dataclasses import asdict
from functools import partial
from pathlib import Path

from stemloop.errors import InputError, StemloopError, check_version
from stemloop.evals.results import GATE_FORMAT
from stemloop.model.lineage import lineage
from stemloop.model.resolve import (
    ADAPTER_CONFIG,
    SMALL_FILES,
    WEIGHT_FILES,
    ModelSource,
    resolve_model,
)
from stemloop.records import Json
from stemloop.runs.outputs import access_of
from stemloop.runs.registry import Entry, Registry, now, parse, tested_settings
from stemloop.utils import files
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors

log = logging.getLogger("stemloop")

EVIDENCE = ["verdict", "metric", "difference", "interval", "n", "candidate", "baseline", "data"]
EVIDENCE += ["pass_rate", "notes"]


def promote(
    *,
    model: str | Path,
    name: str,
    verdict: str | Path | None = None,
    force: bool = False,
    registry: str | Path | None = None,
) -> Json:
    """Copy a model into the registry, and point `name` (NAME or NAME@ALIAS) at it.

    `verdict` is a gate's result for this very model, or the folder that holds it. It must be a
    pass against the version that is replaced, unless `force` is set, which is recorded.
    """
    with show_progress(), translate_errors():
        store, (name, alias) = Registry(registry), alias_of(name)
        store.check_writable()
        evidence = _evidence(Path(verdict).expanduser()) if verdict else None
        source = resolve_model(model, registry=store.path)
        source.check_weights()
        if (objection := _objection(evidence, source)) and not force:
            raise _refusal(objection)
        with store.changing(name) as entry:
            was = entry.current(alias)
            if was and _is_version(source, name, was):
                _register(store, entry, source, None)  # which mends a damaged copy
                log.info("%s@%s is already this model", name, alias)
                return {"name": name, "action": "none", "alias": alias, "version": was["version"]}
            if evidence and was and not objection:
                objection = _wrong_baseline(evidence, f"{name}@{was['version']}", store)
                if objection and not force:
                    raise _refusal(objection)
            tested = evidence and source.matches(_sha(evidence, "candidate"))
            sampling = tested_settings(evidence) if evidence and tested else None
            version = _register(store, entry, source, sampling)
            entry.aliases.setdefault(alias, []).append(version["version"])
            if not objection:
                version["verdict"] = evidence
            previous = was["version"] if was else None
            return entry.note("promote", alias, previous, forced=bool(objection), verdict=evidence)


def rollback(name: str, *, registry: str | Path | None = None) -> Json:
    """Undo the last promotion to NAME or NAME@ALIAS that has not been undone yet."""
    store, (name, alias) = Registry(registry), alias_of(name)
    store.entry(name).find(alias)
    with translate_errors(), store.changing(name) as entry:
        if len(entry.aliases[alias]) < 2:
            raise InputError(f"{name}@{alias} has no earlier version to go back to")
        resolve_model(f"{name}@{entry.aliases[alias][-2]}", registry=store.path).check_weights()
        return entry.note("rollback", alias, entry.aliases[alias].pop())


def models(name: str | None = None, *, registry: str | Path | None = None) -> Json:
    """Every model in the registry, or one: its versions with their lineage, aliases and history."""
    store = Registry(registry)
    entries = [store.entry(each) for each in ([parse(name)[0]] if name else store.names())]
    listed = [
        asdict(entry) | {"aliases": {alias: stack[-1] for alias, stack in entry.aliases.items()}}
        for entry in entries
    ]
    return {"registry": str(store.path), "models": listed}


def alias_of(reference: str) -> tuple[str, str]:
    name, alias = parse(reference)
    if alias.isdecimal():
        raise InputError(f"{reference} is a version, which never moves; name an alias, or none")
    return name, alias


def _evidence(path: Path) -> Json:
    file = path / "gate.json" if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"{file}: no such file; stemloop gate writes it")
    found = files.read_json(file)
    if found.get("kind") != "gate":
        raise InputError(f"{file} is not a verdict of stemloop gate")
    check_version(found.get("format"), GATE_FORMAT, file)
    return {"path": str(file.resolve()), **{key: found.get(key) for key in EVIDENCE}}


def _sha(evidence: Json, side: str) -> str | None:
    return ((evidence[side] or {}).get("model") or {}).get("sha256")


def _is_version(source: ModelSource, name: str, version: Json) -> bool:
    """Another number for the same weights stands for other settings."""
    other = source.name.startswith(f"{name}@") and source.name != f"{name}@{version['version']}"
    return not other and source.matches(version["sha256"])


def _refusal(objection: str) -> InputError:
    return InputError(f"{objection}. To promote it regardless, pass --force")


def _wrong_baseline(evidence: Json, replaced: str, store: Registry) -> str | None:
    sha256, name = _sha(evidence, "baseline"), (evidence["baseline"].get("model") or {}).get("name")
    if sha256 == store.find(replaced)[1]["sha256"]:
        return None
    if resolve_model(replaced, registry=store.path).matches(sha256):
        return None
    return (
        f"the verdict's baseline is {name or 'not recorded'}, and not {replaced}, which would be "
        f"replaced: evaluate {replaced}, and gate against that"
    )


def _objection(evidence: Json | None, source: ModelSource) -> str | None:
    if evidence is None:
        return "a promotion needs evidence: pass --verdict, the result of stemloop gate"
    if not source.matches(_sha(evidence, "candidate")):
        return f"{evidence['path']} is not about {source.name}, or the model has changed since"
    if evidence["verdict"] != "pass":
        return f"the verdict in {evidence['path']} is {evidence['verdict']}"
    return None


def _register(store: Registry, entry: Entry, source: ModelSource, sampling: Json | None) -> Json:
    """The version that holds this model, which is added if there is none.

    Other tested settings make another version, so that no alias changes how another is served.
    """
    base, known = source.base, [v for v in entry.versions if source.matches(v["sha256"])]
    if base and not base.on_hub:
        source.check_base()
        _copy(store.folder(base.fingerprint), base, None)
    own_base = store.folder(base.fingerprint) if base and not base.on_hub else None
    _copy(store.folder(known[0]["sha256"] if known else source.fingerprint), source, own_base)
    known.sort(key=lambda version: f"{entry.name}@{version['version']}" != source.name)
    for version in known:
        if sampling is None or version.setdefault("sampling", sampling) == sampling:
            return version
    entry.versions.append(
        {
            "version": len(entry.versions) + 1,
            "sha256": known[0]["sha256"] if known else source.fingerprint,
            "created": now(),
            "source": source.name,
            "base": {"name": base.name, "sha256": base.fingerprint} if base else None,
            "lineage": lineage(source),
            "verdict": None,
            **({} if sampling is None else {"sampling": sampling}),
        }
    )
    return entry.versions[-1]


def _copy(target: Path, source: ModelSource, base: Path | None) -> None:
    """Copy a model's files, unless the registry has them intact."""
    source.check_weights()
    origin = source.with_weights()
    names = {file.name for kind in SMALL_FILES + WEIGHT_FILES for file in origin.glob(kind)}
    if target.exists() and _is_copy(target, source, names - {"state.json"}):
        return
    with files.atomic_folder(target, access_of(source.access_marks)) as folder:
        for name in names:
            shutil.copyfile(origin / name, folder / name)
        if base:
            settings = files.read_json(folder / ADAPTER_CONFIG)
            files.write_json(folder / ADAPTER_CONFIG, settings | {"base_model_name_or_path": base})
        if not _is_copy(folder, source, names):
            raise StemloopError(
                f"{source.name} is damaged, or changed while it was copied; repeat the command"
            )


def _is_copy(folder: Path, source: ModelSource, names: set[str]) -> bool:
    """The fingerprint covers the weights. Some JSON files differ between two saves of a model."""
    same = partial(filecmp.cmp, shallow=False)
    try:
        for name in names:
            if name.endswith(".json"):
                json.loads((folder / name).read_bytes())
            elif not name.endswith(".safetensors") and not same(
                folder / name, source.folder / name
            ):
                return False
        return (
            ModelSource(source.name, folder, False, source.base).fingerprint == source.fingerprint
        )
    except (InputError, OSError, ValueError):
        return False
