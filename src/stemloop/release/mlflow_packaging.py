"""Packaging a transformers folder as an MLflow model that is made of code, with no pickle."""

import hashlib
import os
import re
import shutil
import sys
import tempfile
import warnings
from contextlib import ExitStack, chdir
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import yaml

from stemloop.errors import require
from stemloop.records import Json

PACKAGE = Path(__file__).parent.parent
REQUIREMENTS = ("mlflow", "torch", "transformers", "jinja2", "msgspec", "llguidance")
SOURCES = ("errors.py", "records.py", "chat/**/*.py", "model/grammar/*.py")


def import_pyfunc() -> ModuleType:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    return require("mlflow.pyfunc", "mlflow", "--format mlflow")


def save_mlflow(merged: Path, out: Path, metadata: Json, sampling: Json) -> None:
    """Write into the empty folder `out`. The model gets a renamed copy of the code that it needs,
    so it neither needs Stemloop nor clashes with an installed one."""
    sources = [path for pattern in SOURCES for path in sorted(PACKAGE.glob(pattern))]
    name = f"stemloop_{hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:8]}"

    def copy(source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        text = re.sub(r"(?m)^from stemloop\b", f"from {name}", source.read_text("utf-8"))
        target.write_text(text, "utf-8")

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        code, script = Path(scratch, name), Path(scratch, "chat_model.py")
        for source in sources:
            copy(source, code / source.relative_to(PACKAGE))
        for package in (code, code / "model"):
            (package / "__init__.py").touch()
        copy(PACKAGE / "release" / "mlflow_model.py", script)
        stack.enter_context(chdir(scratch))  # MLflow would copy in the working folder's uv project
        stack.enter_context(warnings.catch_warnings(action="ignore", category=UserWarning))
        sys.path.append(scratch)  # MLflow runs the script before it has copied the rest
        stack.callback(sys.path.remove, scratch)
        import_pyfunc().save_model(
            str(out),
            python_model=str(script),
            code_paths=[str(code)],
            artifacts={"model": str(merged)},
            pip_requirements=[_pin_version(library) for library in REQUIREMENTS],
            metadata=metadata,
            signature=_signature(sampling),
        )
    for cache in out.rglob("__pycache__"):
        shutil.rmtree(cache)
    _make_paths_relative(out / "MLmodel")


def _make_paths_relative(file: Path) -> None:
    """MLflow records where the script and the weights came from, which were temporary folders."""
    model = yaml.safe_load(file.read_bytes())
    flavor = model["flavors"]["python_function"]
    flavor["model_code_path"] = Path(flavor["model_code_path"]).name
    weights = flavor["artifacts"]["model"]
    weights["uri"] = weights["path"]
    file.write_text(yaml.safe_dump(model), "utf-8")


def _signature(sampling: Json) -> object:
    """Without a signature, MLflow drops `params`. It adds these defaults to every request."""
    from mlflow.models import ModelSignature
    from mlflow.types import ParamSchema, ParamSpec

    specs = [
        ("temperature", "double", float(sampling.get("temperature", 0))),
        ("top_p", "double", 1.0),
        ("max_tokens", "long", sampling.get("max_new_tokens", 256)),
    ]
    return ModelSignature(params=ParamSchema([ParamSpec(*spec) for spec in specs]))


def _pin_version(library: str) -> str:
    installed = version("mlflow-skinny" if library == "mlflow" else library)
    return f"{library}=={installed.partition('+')[0]}"
