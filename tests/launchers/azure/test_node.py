"""A job's own shell line, with folders in the place of Azure's mounts."""

import json
import os
import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import support
from launchers.azure.mock_azure import WORKSPACE

import stemloop as sl
from stemloop.launchers.azure import node
from stemloop.launchers.azure.azureml import LINKS
from stemloop.utils.azure_identity import sign_in


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(node.signal, "signal", lambda *_: None)

    def run(script, **given):
        places = {"out": tmp_path / "out", "trained": tmp_path / "trained"}
        rest = dict.fromkeys(["base", "start", "links", "secret", "ray"])
        return node.run(Namespace(**places | rest | given, command=["/bin/sh", "-c", script, "sh"]))

    return run


def test_secrets_reach_the_command_from_the_vault(cloud, run, monkeypatch, capfd):
    monkeypatch.setattr(node, "sign_in", lambda _: sign_in("cli"))
    assert run('printf %s "$JUDGE"; exit 3', secret=[f"JUDGE={cloud.url}/secrets/judge"]) == 3
    assert capfd.readouterr().out == "it's a secret"
    with pytest.raises(sl.InputError, match=r"can't read .*/secrets/gone"):
        run("true", secret=[f"JUDGE={cloud.url}/secrets/gone"])


def test_a_head_joins_the_platforms_ray_and_waits_for_no_other_rank(run, monkeypatch, capfd):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert [run('echo "$RAY_ADDRESS/$WORLD_SIZE"', ray=ray) for ray in (True, False)] == [0, 0]
    assert capfd.readouterr().out.split() == ["auto/", "/8"]


def test_only_a_first_rank_that_succeeds_hands_over_the_model(run, tmp_path, monkeypatch):
    save(tmp_path / "out", {"sft/model/weights": b"sft", "grpo/model/weights": b"grpo"})
    assert run("kill -9 $$") == 137
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "1")
        assert run("true") == 0 and not (tmp_path / "trained").exists()
    assert run("true") == 0 and (tmp_path / "trained/weights").read_bytes() == b"grpo"


def test_a_checkpoint_whose_rename_was_cut_short_is_dropped(run, tmp_path):
    names = ["step-1", "step-2", ".step-2.partial", ".step-3.partial", "step-0", ".step-0.removed"]
    saved = save(tmp_path / "out/checkpoints", {f"{name}/file": b"" for name in names})
    assert run("true") == 0 and [path.name for path in saved.glob("step-*")] == ["step-1"]


def test_a_mount_that_cannot_rename_a_folder_is_found_at_once(run, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(Path, "rename", refuse)
    with pytest.raises(sl.StemloopError, match=r"not implemented.*job.storage"):
        run("true")
    assert not list((tmp_path / "out").iterdir())


def test_an_earlier_jobs_adapter_is_given_its_base_where_that_is_now(run, tmp_path, capfd):
    base = save(tmp_path / "base", {"config.json": b"{}"})
    start = save(
        tmp_path / "start", {"adapter_config.json": b'{"base_model_name_or_path": "/was"}'}
    )
    assert run('cat "$2/adapter_config.json"', base=base, start=start) == 0
    assert json.loads(capfd.readouterr().out) == {"base_model_name_or_path": str(base)}


@pytest.mark.slow
def test_two_ranks_train_and_the_next_job_resumes(cloud, laptop, tiny, tmp_path, mlflow_server):
    from mlflow import MlflowClient

    tracker = MlflowClient(mlflow_server)
    lent = tracker.create_run(tracker.create_experiment(tmp_path.name)).info.run_id
    (out := tmp_path / "the run").mkdir()

    def train(steps):
        options = {"model": tiny(), "steps": steps, "lr": 1e-2, "job.workspace": WORKSPACE}
        job = sl.launch("azureml", config="job.yaml", image="a:1", nodes=2, gpus=0, **options)
        sent, place = cloud.job(job.handle["job"]), tmp_path / job.handle["job"]
        mounts = {"outputs.run": out, "outputs.model": place / "the model"}
        for key, given in sent["inputs"].items():
            asset = cloud.held[given["uri"].removeprefix(f"{WORKSPACE}/")]["properties"]
            path = (asset.get("dataUri") or asset["modelUri"]).partition("/paths/")[2]
            mounts[f"inputs.{key}"] = save(
                place / f"its {key}", cloud.below(f"workspaceblobstore/{path}")
            )
        line = re.sub(r"\$\{\{(.*?)\}\}", lambda m: str(mounts[m[1]]), sent["command"])
        variables = (
            os.environ
            | sent["environmentVariables"]
            | {
                "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(support.free_port()),
                "GLOO_SOCKET_IFNAME": "lo",
                "WORLD_SIZE": "2",
                "LOCAL_RANK": "0",
                "AZUREML_RUN_ID": job.handle["job"],
                "MLFLOW_RUN_ID": lent,
                "MLFLOW_TRACKING_URI": mlflow_server,
            }
        )
        ranks = [
            subprocess.Popen(
                ["/bin/sh", "-c", line.replace(LINKS, str(place / "links"))],
                env=variables | {"RANK": rank, "NODE_RANK": rank},
                cwd=place,
                stdout=subprocess.PIPE,
            )
            for rank in "01"
        ]
        try:
            logs = [rank.communicate(timeout=600)[0] for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        assert [rank.returncode for rank in ranks] == [0, 0], logs
        sent["status"] = "Completed"
        folder = f"workspaceartifactstore/ExperimentRun/dcid.{job.handle['job']}/user_logs"
        cloud.blobs[f"{folder}/std_log_process_0.txt"] = logs[0]
        job.follow()
        return sl.Run(job.out).metrics, (place / "the model/adapter_model.safetensors").read_bytes()

    (before, early), (after, late) = train(2), train(3)
    assert [row["step"] for row in after] == [1, 2, 3] and after[:2] == before
    assert all(row["grad_norm"] > 0 for row in after) and early != late
    assert len(list(out.glob("checkpoints/step-000003/*/*.safetensors"))) == 2  # one of each rank
    assert [m.step for m in tracker.get_metric_history(lent, "train/loss")] == [1, 2, 3]
