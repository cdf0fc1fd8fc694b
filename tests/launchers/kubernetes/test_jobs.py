"""Against a real API server. The tests do the operators' part."""

import base64
import json
import os
import random
import socketserver
import subprocess
import threading
from contextlib import ExitStack

import pytest
import support
from launchers.kubernetes.node import waiting
from launchers.kubernetes.plane import until

import stemloop as sl
from stemloop.launchers.kubernetes.client import VERSIONS

pytestmark = pytest.mark.service

KINDS = {"kubeflow": "TrainJob", "kuberay": "RayJob"}
AWKWARD = """$(HOME) $$ ${{ a }} "it's" `x`"""
FIRST_NODE = {
    "jobset.sigs.k8s.io/jobset-name": "train",
    "jobset.sigs.k8s.io/replicatedjob-name": "node",
    "batch.kubernetes.io/job-completion-index": "0",
}
EVERYTHING = {
    "nodes": 2,
    "gpus": 8,
    "cpus": 16,
    "memory": "64Gi",
    "secrets": {"HF_TOKEN": "keys/hub"},
    "node_selector": {"nvidia.com/gpu.product": "H100"},
    "tolerations": ["nvidia.com/gpu", "team=ml:NoSchedule"],
    "pull_secret": "keys",
}


def trainer_pod(trainjob):
    """As Trainer puts it together."""
    trainer, [patch] = trainjob["spec"]["trainer"], trainjob["spec"]["runtimePatches"]
    [job] = patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
    pod = job["template"]["spec"]["template"]["spec"]
    own = {key: trainer[key] for key in ("image", "command", "env")}
    return pod | {"containers": [pod["containers"][0] | own]}


def speaker(target, job):
    """The labels and spec of the pod that has the output."""
    if target == "kubeflow":
        return FIRST_NODE, trainer_pod(job)
    template = job["spec"]["submitterPodTemplate"]
    return template["metadata"]["labels"], template["spec"]


def end(space, target, failure=None):
    if target == "kuberay":
        outer, inner = ("Failed", "FAILED") if failure else ("Complete", "SUCCEEDED")
        status = {"jobDeploymentStatus": outer, "jobStatus": inner, "message": failure or ""}
    else:
        condition = {"type": "Failed" if failure else "Complete", "status": "True", "reason": "R"}
        when = {"message": failure or "", "lastTransitionTime": "2026-01-01T00:00:00Z"}
        status = {"conditions": [condition | when]}
    space.set_status(KINDS[target], "train", **status)


@pytest.mark.parametrize("target", KINDS)
def test_create_watch_relaunch_and_delete(target, launch, space, node):
    job, kind = launch(target, EVERYTHING), KINDS[target]
    stored = space.get(kind, "train")
    assert "the-hubs-own-token" not in json.dumps([stored, job.handle])
    assert job.status().state == "pending" and list(job.logs()) == []
    with pytest.raises(sl.InputError, match="has not ended: run `stemloop jobs stop train`"):
        launch(target)

    node.add_pod(space, stored, "talker", *speaker(target, stored), phase="Running")
    if target == "kuberay":
        space.set_status(kind, "train", jobStatus="RUNNING", jobDeploymentStatus="Running")
    assert job.status().state == "running"
    node.say(space, "talker", ["one", "same"])
    lines = job.logs(follow=True)
    assert [next(lines), next(lines)] == ["one", "same"]
    node.say(space, "talker", ["same"])
    node.say(space, "talker", ["last  é"], second=1)
    end(space, target, failure="out of memory")
    assert list(lines) == ["same", "last  é"]  # after a cut: nothing lost, nothing twice
    assert (job.status().state, job.status().detail) == ("failed", "out of memory")

    again = launch(target)
    assert space.get(kind, "train")["metadata"]["uid"] != stored["metadata"]["uid"]
    assert again.status().state == "pending" and "ConfigMap/train-bundle" in space.made()
    again.stop()
    assert again.status().state == "stopped"
    until(lambda: not space.made() and not space.all("Pod"))
    again.stop()


def test_status_says_why_a_pod_waits_and_how_far_it_is(launch, space, node):
    job, stored = launch("kubeflow"), space.get("TrainJob", "train")
    stuck = waiting("node", "ImagePullBackOff", "no such image")
    node.add_pod(space, stored, "first", *speaker("kubeflow", stored), **stuck)
    assert job.status().detail == "ImagePullBackOff: no such image"
    space.set_status("Pod", "first", phase="Running", containerStatuses=[])
    progress = {"progressPercentage": 40, "lastUpdatedTime": "2026-01-01T00:00:00Z"}
    space.set_status("TrainJob", "train", trainerStatus=progress)
    assert (job.status().state, job.status().detail) == ("running", "40%")


def test_a_queued_job_may_ask_for_what_is_in_use_but_not_for_more_than_there_is(launch, space):
    space.add("LocalQueue", "gpus")
    space.add_quota({"requests.nvidia.com/gpu": "16"})
    spec = trainer_pod(launch("kubeflow", dry_run=True)["manifest"][0])
    spec["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": "8"}}
    space.add("Pod", "neighbour", spec=spec)
    with pytest.raises(sl.InputError, match=r"needs 16 of requests.nvidia.com/gpu.* leaves 8:"):
        launch("kubeflow", {"nodes": 2, "gpus": 8})
    with pytest.raises(sl.InputError, match=r"needs 24 of .* leaves 16:"):
        launch("kubeflow", {"nodes": 3, "gpus": 8, "queue": "gpus"})
    job = launch("kubeflow", {"nodes": 2, "gpus": 8, "queue": "gpus"})
    assert job.status().detail == "waiting in the queue gpus"


@pytest.mark.parametrize(
    ("target", "job", "cause"),
    [
        ("kubeflow", {"namespace": "nowhere"}, "no namespace nowhere"),
        ("kubeflow", {"context": "other"}, "get-contexts"),
        ("kubeflow", {"runtime": "torch-distrib"}, "did you mean 'torch-distributed'"),
        ("kubeflow", {"runtime": "plain"}, "lacks the torch policy"),
        ("kubeflow", {"volume": "other"}, "no PersistentVolumeClaim other"),
        ("kuberay", {"volume": "single", "nodes": 2}, "ReadWriteMany"),
        ("kuberay", {"secrets": {"HF_TOKEN": "absent"}}, "names no Secret"),
        ("kuberay", {"secrets": {"HF_TOKEN": "keys"}}, "no key HF_TOKEN, only: hub"),
        ("kuberay", {"pull_secret": "absent"}, "no Secret absent"),
        ("kubeflow", {"queue": "absent"}, "no LocalQueue absent"),
        (
            "kubeflow",
            {"node_selector": {"zone": "not a label"}},
            "nodeSelector",
        ),
    ],
)
def test_what_is_missing_is_named_and_nothing_is_made(launch, space, target, job, cause):
    space.add_claim("single", "ReadWriteOnce")
    with pytest.raises(sl.InputError, match=cause) as caught:
        launch(target, job)
    assert "\n" not in str(caught.value) and not space.made()


def test_a_quota_on_memory_asks_for_an_amount(launch, space):
    space.add_quota({"limits.memory": "100Gi"})
    with pytest.raises(sl.InputError, match=r"Set job\.cpus and job\.memory"):
        launch("kuberay")
    with pytest.raises(sl.InputError, match=r"needs 129Gi of limits\.memory"):  # with the submitter
        launch("kuberay", {"nodes": 2, "memory": "64Gi"})


def test_a_failure_half_way_takes_the_job_back(launch, space):
    space.add_quota({"configmaps": "1"})  # each of the two passes its rehearsal
    with pytest.raises(sl.InputError, match=r"train-bundle.*exceeded quota"):
        launch("kuberay")
    assert not space.made()


def test_what_others_made_is_left_alone(launch, space):
    space.add("ConfigMap", "train-bundle", data={"theirs": "1"})
    with pytest.raises(sl.InputError, match="Stemloop did not make"):
        launch("kubeflow")
    assert not space.made() and space.get("ConfigMap", "train-bundle")["data"] == {"theirs": "1"}


def test_the_service_of_a_trainjobs_name_must_be_jobsets(launch, space):
    space.add("Service", "train", spec={"clusterIP": "None"})
    with pytest.raises(sl.InputError, match="needs that name for its nodes"):
        launch("kubeflow")
    owner = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "name": "train",
        "uid": "1",
    }
    owned = {"metadata": {"ownerReferences": [owner]}}
    space.plane.call("PATCH", space.path("Service", "train"), owned)
    launch("kubeflow", {"command": "serve", "secrets": {"STEMLOOP_API_KEY": "keys/hub"}})
    assert "Service/train-api" in space.made()


def test_only_plain_files_come_back_from_the_volume(launch, space, node):
    job, run = launch("kubeflow"), node.volumes(space.name) / "stemloop/runs/train"
    for name in ("model/weights", ".bundle-1/reward.py", "checkpoints/.step-1.partial/weights"):
        (run / name).parent.mkdir(parents=True)
        (run / name).write_text("1")
    (run / "soft").symlink_to("model/weights")
    (run / "hard").hardlink_to(run / "model/weights")
    end(space, "kubeflow")
    here = job.fetch().path
    found = {
        str(p.relative_to(here)) for p in here.rglob("*") if p.is_file() and not p.is_symlink()
    }
    assert found == {".job.json", "model/weights", "soft", "hard"}
    os.mkfifo(run / "pipe")
    with pytest.raises(sl.StemloopError, match="not a plain file"):
        job.fetch()


def test_credentials_and_rights(launch, space, plane, tmp_path, caplog):
    plane.kubeconfig(tmp_path / "kubeconfig", space.name, token="expired-token")
    with pytest.raises(sl.InputError, match="log in again"):
        launch("kubeflow")
    plane.kubeconfig(tmp_path / "kubeconfig", space.name, token="guest-token")
    with pytest.raises(sl.InputError, match=r"trainjobs.*administrator"):
        launch("kubeflow")
    rule = {"apiGroups": ["*"], "resources": ["trainjobs", "configmaps"], "verbs": ["*"]}
    space.add("Role", "launcher", rules=[rule])
    role, guest = {"kind": "Role", "name": "launcher"}, {"kind": "User", "name": "guest"}
    space.add("RoleBinding", "guest", roleRef=role, subjects=[guest])
    launch("kubeflow")
    assert "may not check the volume" in caplog.text and "TrainJob/train" in space.made()


def test_a_cluster_that_hangs_up(launch, space, tmp_path):
    with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        file, url = tmp_path / "kubeconfig", f"https://127.0.0.1:{server.server_address[1]}"
        file.write_text(file.read_text().replace(space.plane.url, url))
        with pytest.raises(sl.StemloopError, match="can't reach Kubernetes"):
            launch("kubeflow")
        server.shutdown()


def spec_of(version):
    return version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]


def as_in_trainer_2_1(version):
    pod = spec_of(version).pop("runtimePatches")
    for key in [
        "trainingRuntimeSpec",
        "template",
        "spec",
        "replicatedJobs",
        "template",
        "spec",
        "template",
        "spec",
    ]:
        pod = pod.get("items", pod)["properties"][key]
    del pod["properties"]["securityContext"], pod["properties"]["terminationGracePeriodSeconds"]
    del pod["properties"]["containers"]["items"]["properties"]["securityContext"]
    for field in pod["properties"].values():
        field.pop("x-kubernetes-validations", None)
    name = {"type": "object", "properties": {"name": {"type": "string"}}}
    fields = {"targetJobs": {"type": "array", "items": name}, "spec": pod}
    overrides = {"type": "array", "items": {"type": "object", "properties": fields}}
    spec_of(version)["podTemplateOverrides"] = overrides


def test_trainer_2_1_gets_its_own_form(launch, space, plane, caplog):
    caplog.set_level("INFO")
    with plane.other_version("trainjobs.trainer.kubeflow.org", as_in_trainer_2_1):
        launch("kubeflow", EVERYTHING)
        [override] = space.get("TrainJob", "train")["spec"]["podTemplateOverrides"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in override["spec"]["volumes"]
    assert "to reach the volume" in caplog.text  # that form has no fsGroup, and this pod does


def test_a_missing_or_old_kuberay(launch, space, plane, monkeypatch):
    def older(version):
        del spec_of(version)["rayClusterSpec"]["properties"]["authOptions"]

    old = plane.other_version("rayjobs.ray.io", older)
    with old, pytest.raises(sl.InputError, match="token"):
        launch("kuberay")
    monkeypatch.setitem(VERSIONS, "RayJob", "not.installed/v1")
    with pytest.raises(sl.InputError, match="knows no RayJob: install KubeRay"):
        launch("kuberay")


def test_a_server_gets_a_service(launch, space, promoted):
    job = launch("kuberay", {"command": "serve", "secrets": {"STEMLOOP_API_KEY": "keys/hub"}})
    head = space.get("RayJob", "train")["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]
    assert space.get("Service", "train-api")["spec"]["selector"] == head["metadata"]["labels"]
    assert job.handle["url"] == f"http://train-api.{space.name}.svc:8000"
    with pytest.raises(sl.InputError, match="the RayJob train has that name"):
        sl.deploy("kubernetes", model="help_desk", job={"name": "train", "image": "a:1"})


def test_a_large_bundle_goes_to_the_volume_once(launch, space, node, tmp_path):
    noise = base64.b64encode(random.Random(0).randbytes(2**21))
    (tmp_path / "big file.txt").write_bytes(noise)
    large = {"include": ["big file.txt"]}
    with pytest.raises(sl.InputError, match="ErrImagePull: not found"):
        launch("kubeflow", large | {"image": "absent"})
    assert not space.made()
    launch("kubeflow", large)
    assert space.made() == {"TrainJob/train"}
    pod = node.container(space, trainer_pod(space.get("TrainJob", "train")), tmp_path / "pod")
    archive = pod.command[pod.command.index("--bundle") + 1]
    assert subprocess.check_output(["tar", "-xOf", archive, "big file.txt"]) == noise
    node.commands.clear()
    launch("kubeflow", large | {"name": "second"})
    assert not any("head -c" in " ".join(command) for command in node.commands)


def test_a_trainjobs_command_trains_as_two_nodes(launch, space, node, tiny, tmp_path):
    job = launch("kubeflow", {"nodes": 2, "variables": {"NOTE": AWKWARD}}, model=tiny())
    stored = space.get("TrainJob", "train")
    trainer = stored["spec"]["trainer"]
    injected = {
        "PET_NNODES": str(trainer["numNodes"]),
        "PET_NPROC_PER_NODE": str(trainer["numProcPerNode"]),
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(support.free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with ExitStack() as stack:
        processes = []
        for rank in "01":
            pod = node.container(space, trainer_pod(stored), tmp_path / f"pod-{rank}")
            log = stack.enter_context((tmp_path / f"{rank}.log").open("w"))
            variables = pod.env | injected | {"PET_NODE_RANK": rank}
            processes.append(subprocess.Popen(pod.command, env=variables, stdout=log, stderr=log))
            stack.callback(processes[-1].terminate)
        codes = [process.wait(900) for process in processes]
    first, second = ((tmp_path / f"{rank}.log").read_text() for rank in "01")
    assert codes == [0, 0], first + second
    assert f"NOTE is {AWKWARD} on rank 0" in first

    node.add_pod(space, stored, "first", *speaker("kubeflow", stored), phase="Succeeded")
    node.say(space, "first", first.splitlines())
    end(space, "kubeflow")
    assert job.follow().state == "succeeded"
    assert [row["step"] for row in sl.Run(job.out).metrics] == [1, 2]
    shown = list(job.logs())

    job.stop()
    until(lambda: not space.made() and not space.all("Pod"))
    assert list(job.logs()) == shown  # now from the volume
    run = job.fetch()
    assert run.config["backend"]["workers"] == 2 and run.metrics[-1]["grad_norm"] > 0
    assert (run.model / "adapter_model.safetensors").exists() and not space.made()


def test_a_rayjobs_entrypoint_trains_and_resumes(launch, space, node, tiny, tmp_path):
    """On one node it needs no Ray."""
    job = launch("kuberay", {"variables": {"NOTE": AWKWARD}}, model=tiny(), steps=1)
    for attempt, steps in enumerate([[1], [1, 2]]):
        spec = space.get("RayJob", "train")["spec"]
        template = spec["rayClusterSpec"]["headGroupSpec"]["template"]
        head = node.container(space, template["spec"], tmp_path / f"head-{attempt}")
        command = ["bash", "-ce", head.read(spec["entrypoint"])]
        done = subprocess.run(command, env=head.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert done.stdout.count(f"NOTE is {AWKWARD} on") == 8  # one step's episodes
        end(space, "kuberay")
        assert [row["step"] for row in job.fetch().metrics] == steps
        job = launch("kuberay", {"variables": {"NOTE": AWKWARD}}, model=tiny(), steps=2)
