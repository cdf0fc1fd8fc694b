"""`deploy`: a promoted model, served on a platform."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from stemloop.config_loader import load_config
from stemloop.errors import InputError, unknown
from stemloop.launchers import secret_checks
from stemloop.launchers.config import DeployConfig
from stemloop.launchers.spec import Deployer, Deployment
from stemloop.model.resolve import ModelSource, resolve_model
from stemloop.options import DeployOptions
from stemloop.records import Json
from stemloop.release.export import export
from stemloop.runs.registry import Registry
from stemloop.serving.config import SamplingSettings
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors


def deploy(
    target: str,
    *,
    config: str | Path | None = None,
    dry_run: bool = False,
    **options: Unpack[DeployOptions],
) -> Json:
    """Serve a model of the registry behind a key, on `kubernetes` or `azureml`.

    Returns its `url`, and in `key_hint` how to get the key; a dry run returns the `manifest`.
    Deploying under the same name again replaces the model, and keeps the address and the key.
    """
    with show_progress(), translate_errors():
        deployer, settings = _deployer(target), load_config(DeployConfig, config, options)
        job, registry = settings.job, Registry(settings.registry)
        if Path(settings.model).is_dir() and not re.fullmatch(r"[\w.@-]+", settings.model):
            raise InputError(f"{settings.model} is a folder: promote it, and deploy it by its name")
        reference, version = registry.find(settings.model)
        name = job.name or re.sub(r"[_.]", "-", reference.partition("@")[0])
        sha256, tested = version["sha256"], SamplingSettings.of(reference, version)
        secret_checks.check_options({"template_args": tested.template_args}, job)
        plan = Deployment(
            name, reference, sha256, None, settings.engine, settings.replicas, job, tested
        )
        about = {"target": target, "name": name, "model": reference}
        if dry_run:
            return about | {"manifest": deployer.manifest(plan)}
        getattr(deployer, "check", deployer.manifest)(plan)
        if not (source := resolve_model(reference, registry=registry.path)).matches(sha256):
            raise InputError(f"the files of {reference}, or its base, changed after its promotion")
        if tested.precision == "4bit":
            _check_merges_in_4bit(source)
        with tempfile.TemporaryDirectory(prefix="stemloop-deploy-") as scratch:
            out = Path(scratch, "model")
            folder = export(model=reference, out=out, dtype=plan.dtype, registry=registry.path)
            return about | deployer.deploy(replace(plan, folder=folder))


def _check_merges_in_4bit(source: ModelSource) -> None:
    """Only an adapter that was trained on 4-bit weights is merged into their rounded values."""
    from stemloop.model.quantised import adapter_dtype

    if adapter_dtype(source) is None:
        raise InputError(
            f"{source.name} was tested in 4 bits, but its merged weights would not be: "
            "evaluate it without backend.quantize and promote it again, or use `stemloop serve`"
        )


def _deployer(target: str) -> Deployer:
    if target == "kubernetes":
        from stemloop.launchers.kubernetes.deploy import KubernetesDeployer

        return KubernetesDeployer()
    if target == "azureml":
        from stemloop.launchers.azure.deploy import AzureDeployer

        return AzureDeployer()
    raise InputError(unknown("target", target, ["azureml", "kubernetes"]))
