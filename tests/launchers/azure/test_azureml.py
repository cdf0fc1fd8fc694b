"""The official client, against a mock of the service."""

import json
import re
from pathlib import Path

import pytest
import yaml
from launchers.azure.mock_azure import IDENTITY, SIGNATURE, SUBSCRIPTION, WORKSPACE, error

import stemloop as sl
from stemloop.launchers.azure import blobs, ml
from stemloop.utils.azure_identity import sign_in

VAULT = "https://team.vault.azure.net/secrets/judge"
RUN = "workspaceblobstore/stemloop/runs/first-try/"


def launch(dry_run=False, **options):
    given = {"image": "team.azurecr.io/stemloop:1", "job.workspace": f"{SUBSCRIPTION}/group/lab"}
    return sl.launch("azureml", config="job.yaml", dry_run=dry_run, **given | options)


def test_a_dry_run_needs_nothing_and_the_client_accepts_its_documents(laptop, tiny, az):
    options = {"job.identity": IDENTITY, "job.secrets": {"JUDGE": VAULT}, "job.start_from": "sft"}
    dry = sl.launch(
        "azureml", config="job.yaml", dry_run=True, model=tiny(), nodes=2, gpus=2, **options
    )
    made = {ml.kind_of(d): ml.to_entity(d) for d in dry["manifest"]}
    assert list(made) == ["amlCompute", "environment", "data", "model", "commandJob"]
    job, cluster = made["commandJob"], made["amlCompute"]
    assert job._validate().passed and not az.with_suffix(".calls").exists()
    assert (cluster.size, cluster.min_instances) == ("Standard_NC48ads_A100_v4", 0)
    assert (job.resources.instance_count, job.distribution.process_count_per_instance) == (2, 2)
    # The client accepts a placeholder that names nothing, and a model's version that is no number.
    declared = {f"inputs.{n}" for n in job.inputs} | {f"outputs.{n}" for n in job.outputs}
    assert set(re.findall(r"\$\{\{(.*?)\}\}", job.command)) == declared
    assert made["model"].version.isdecimal() and f"--secret JUDGE={VAULT}" in job.command


def test_a_command_that_starts_its_own_ranks_gets_one_process(laptop):
    job = launch(True, gpus=2, **{"backend.kind": "ray"})["manifest"][-1]
    assert job["distribution"]["process_count_per_instance"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"job.variables": {"A": "${{inputs.bundle}}"}}, "may rewrite"),
        ({"job.variables": {"A": "$HOME"}}, "may rewrite"),
        ({"job.variables": {"A": "$(B)"}}, "may rewrite"),
        ({"job.variables": {"RANK": "3"}}, "Azure sets RANK"),
        (
            {"job.secrets": {"A": "hunter2"}},
            r"^job.secrets.A must name a secret in Key Vault, as \S+$",
        ),
        ({"job.secrets": {"A": VAULT.replace(".net", ".net.example")}}, "in Key Vault"),
        ({"job.secrets": {"A": VAULT}}, "needs job.identity"),
        ({"job.identity": "trainer"}, "resource id"),
        ({"job.workspace": "lab"}, "SUBSCRIPTION_ID/RESOURCE_GROUP/WORKSPACE"),
        ({"job.compute": "my cluster"}, "can't name a cluster"),
        ({"job.compute": "local"}, "can't name a cluster"),
        ({"job.storage": "a/b"}, "not a name"),
        ({"job.start_from": "first-try"}, "names this job"),
        ({"image": "a b"}, "not an image"),
        ({"gpus": 9}, "no a100 machine has 9 GPUs"),
    ],
)
def test_what_the_client_would_let_through_is_refused(laptop, options, message):
    with pytest.raises(sl.InputError, match=message):
        launch(True, **options)


@pytest.mark.parametrize("name", ["a\\b.txt", "notes./a.txt"])
def test_a_name_that_storage_would_change_is_refused(laptop, name):
    (laptop / name).parent.mkdir(exist_ok=True)
    (laptop / name).write_text("x")
    with pytest.raises(sl.InputError, match="would change the name"):
        launch(True, **{"job.include": [name]})


@pytest.mark.parametrize("target", ["azureml", "foundry"])
def test_a_server_is_refused_with_the_fix(laptop, target):
    job = {"command": "serve", "secrets": {"STEMLOOP_API_KEY": VAULT}}
    with pytest.raises(sl.InputError, match="stemloop deploy azureml"):
        sl.launch(target, dry_run=True, model="some/model", job=job)


def test_a_job_from_its_launch_to_its_relaunch(cloud, laptop, tiny, monkeypatch):
    odd = "two 'quoted' \"words\", 5$"
    options = {
        "model": tiny(),
        "nodes": 2,
        "job.variables": {"NOTE": odd},
        "job.identity": IDENTITY,
    }
    monkeypatch.setenv("AZUREML_GIT_REPOSITORY_URI", f"http://me:{SIGNATURE}@127.0.0.1/a.git")
    monkeypatch.setenv("AZUREML_GIT_DIRTY", "False")  # the client's stand-ins for a checkout
    job = launch(**options, template_args={"note": "${{inputs.base}}", "lr": "1e-5"})
    sent = cloud.job(name := job.handle["job"])
    assert [path.partition("/")[0] for path in cloud.held] == [
        "computes",
        "environments",
        "data",
        "models",
        "jobs",
    ]
    assert sent["environmentVariables"]["NOTE"] == odd and sent["resources"]["instanceCount"] == 2
    assert sent["outputs"]["model"]["assetName"] == "first-try"
    assert IDENTITY in next(iter(cloud.held.values()))["identity"]["userAssignedIdentities"]

    def files(given):
        asset = cloud.held[sent["inputs"][given]["uri"].removeprefix(f"{WORKSPACE}/")]["properties"]
        path = (asset.get("dataUri") or asset["modelUri"]).partition("/paths/")[2]
        return cloud.below(f"workspaceblobstore/{path}")

    assert files("base") == {file.name: file.read_bytes() for file in Path(tiny()).iterdir()}
    assert files("bundle").keys() == {"job.yaml", "reward.py", "train.jsonl"}
    config = yaml.safe_load(files("bundle")["job.yaml"])
    assert (
        config["track"]["to"] == ["mlflow"]
        and config["template_args"]["note"] == "${{inputs.base}}"
    )
    assert SIGNATURE not in json.dumps([job.handle, cloud.held])

    assert job.status().state == "pending" and list(job.logs()) == []
    with pytest.raises(sl.InputError, match=f"{name} is still Queued.*jobs stop first-try"):
        launch(**options)
    sent["status"] = "Running"
    logs = f"workspaceartifactstore/ExperimentRun/dcid.{name}/user_logs"
    cloud.blobs[first := f"{logs}/std_log_process_00.txt"] = "one\ncafé".encode()[:-1]
    cloud.blobs[f"{logs}/std_log_process_10.txt"] = b"another rank\n"

    def restart(_):
        cloud.blobs[first] = "one\ncafé\ncut short".encode()
        cloud.blobs[f"{logs}/retry_001/std_log_process_00.txt"] = b"again\nthe end"
        job.stop()
        cloud.signature = "an-hour-later"
        patch.setattr(ml, "SIGNATURE_SECONDS", 600)

    monkeypatch.setattr(blobs, "CHUNK", 7)
    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", restart)
        assert list(job.logs(follow=True)) == ["one", "café", "cut short", "again", "the end"]
    assert job.status().state == "stopped"

    written = {"model": b"", "model/a b.json": b"{}", "empty": b"", ".model.partial/x": b"half"}
    cloud.blobs |= {RUN + key: value for key, value in written.items()}
    cloud.blobs[RUN.replace("try/", "try-2/other")] = b"not ours"
    cloud.blobs[RUN + "rollouts"] = b""
    cloud.folders.add(RUN + "rollouts")  # as a mount marks a folder; model has no such mark
    run = job.fetch().path
    assert {p.relative_to(run).as_posix() for p in run.rglob("[!.]*")} == {
        "model",
        "model/a b.json",
        "empty",
    }

    cloud.asked.clear()
    again = launch(**options, template_args={"note": "${{inputs.base}}", "lr": "1e-5"})
    assert (
        cloud.writes() == [("PUT", f"/jobs/{again.handle['job']}")] and again.handle["job"] != name
    )
    assert cloud.job(again.handle["job"])["outputs"]["run"] == sent["outputs"]["run"]
    assert sent["outputs"]["run"]["uri"].endswith(RUN.replace("/", "/paths/", 1))


def test_a_job_starts_from_the_model_of_an_earlier_one(cloud, laptop):
    with pytest.raises(sl.InputError, match="has no model sft"):
        launch(**{"job.start_from": "sft"})
    cloud.create("models/sft/versions/3", {"properties": {"modelType": "custom_model"}})
    job = launch(**{"job.start_from": "sft", "job.workspace": WORKSPACE})
    assert cloud.job(job.handle["job"])["inputs"]["start"]["uri"].endswith("models/sft/versions/3")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": None}, "needs an image"),
        ({"job.workspace": None}, "name the workspace"),
        ({"job.workspace": f"{SUBSCRIPTION}/group/other"}, "az ml workspace create"),
        ({"job.credential": "environment"}, "needs AZURE_TENANT_ID"),
        ({"job.storage": "gone"}, "no datastore gone"),
        (
            {"nodes": 5},
            "needs 120 cores, and the quota of standardNCADSA100v4Family in eastus is 96",
        ),
        ({"job.machine": "h100", "gpus": 8}, "quota.* is 0: ask for more"),
        ({"job.machine": "Standard_E8s_v3"}, "has 0 GPUs, not 1"),
        ({"job.machine": "Standard_E8_v3"}, "did you mean 'standard_e8s_v3'"),
        ({"job.compute": "small", "nodes": 2}, "--max-instances 2"),
        ({"job.compute": "small", "job.identity": IDENTITY}, "does not have job.identity"),
        ({"job.compute": "broken"}, "is Failed: run `az ml compute delete -n broken`"),
    ],
)
def test_what_the_workspace_lacks_is_found_before_anything_is_made(cloud, laptop, options, message):
    small = {"vmSize": "Standard_NC24ads_A100_v4", "scaleSettings": {"maxNodeCount": 1}}
    cluster = {"computeType": "AmlCompute", "properties": small}
    cloud.create("computes/small", {"properties": cluster})
    cloud.create("computes/broken", {"properties": cluster | {"provisioningState": "Failed"}})
    with pytest.raises(sl.InputError, match=message):
        launch(**options)
    assert not cloud.writes()


def test_a_datastore_without_a_key_needs_an_identity(cloud, laptop):
    cloud.credentials = "None"
    with pytest.raises(sl.InputError, match=r"holds no key.*set job.identity"):
        launch()
    assert not cloud.writes()


def test_a_missing_sign_in_is_one_line(cloud, laptop, az, capfd, monkeypatch):
    monkeypatch.setattr("logging.root.handlers", [])  # as outside pytest
    az.write_text(
        "#!/bin/sh\necho \"ERROR: Please run 'az login' to setup account.\" >&2\nexit 1\n"
    )
    with pytest.raises(sl.InputError, match=r"^[^\n]*sign in with `az login`[^\n]*$"):
        launch()
    assert not cloud.asked and "AzureCli" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("where", "answer", "message"),
    [
        ("/computes/", error(400, "Invalid.", "Over the\nquota."), r"Over the quota.*ask for more"),
        ("train.jsonl", (403, b""), "ask the resource's owner"),
        ("/jobs/", error(400, "The image is not allowed."), "submit the job.*not allowed"),
    ],
)
def test_a_late_refusal_leaves_no_cluster_and_no_half_asset(cloud, laptop, where, answer, message):
    cloud.fail("PUT", where, *answer)
    with pytest.raises(sl.InputError, match=message):
        launch()
    kinds = {path.partition("/")[0] for path in cloud.held}
    assert kinds <= {"environments", "data"} and len(cloud.blobs) == 3 * ("data" in kinds)


def test_a_failed_upload_spares_another_jobs_copy_of_the_files(cloud, laptop):
    launch(name="one")
    before = dict(cloud.blobs)
    cloud.fail("PUT", "train.jsonl", 403, b"")
    with pytest.raises(sl.InputError):
        launch(name="two")
    assert cloud.blobs == before


def test_a_job_whose_answer_is_lost_is_cancelled(cloud, laptop):
    cloud.lost = error(409, "The gateway gave up.")
    with pytest.raises(sl.StemloopError, match="gave up"):
        launch()
    assert [job["properties"]["status"] for job in cloud.listed("jobs")] == ["Canceled"]


def test_telemetry_is_off_and_the_metadata_address_is_for_those_who_ask(cloud, monkeypatch):
    client = ml.Workspace(WORKSPACE, "cli").client
    assert client._operation_config.enable_telemetry is False
    monkeypatch.setattr("azure.identity.ManagedIdentityCredential", dict)
    monkeypatch.setenv("DEFAULT_IDENTITY_CLIENT_ID", "of-the-cluster")
    assert sign_in("managed") == {"client_id": "of-the-cluster"}
