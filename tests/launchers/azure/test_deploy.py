import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx2
import pytest
import support
from launchers.azure.mock_azure import ACCOUNT, IDENTITY, SIGNATURE, WORKSPACE, error

import stemloop as sl
from stemloop.launchers.azure import ml
from stemloop.launchers.azure.client import MANAGED_BY
from stemloop.launchers.azure.deploy import AzureDeployer
from stemloop.launchers.config import LaunchConfig
from stemloop.launchers.spec import Deployment

JOB = {"image": "team/stemloop:1", "workspace": WORKSPACE}
ENDPOINT = "onlineEndpoints/support"


@pytest.fixture
def wish(tiny):
    def make(engine="stemloop", name="support", **job):
        job = LaunchConfig(**JOB | job)
        return Deployment(name, "support@3", "a" * 64, Path(tiny()), engine, 2, job)

    return make


def entry_point(manifest):
    return json.loads(manifest[1]["description"].partition("ENTRYPOINT ")[2])


def test_the_client_accepts_the_documents_of_a_dry_run(wish):
    plan = replace(wish(identity=IDENTITY, workspace=None, image=None), folder=None)
    _, environment, endpoint, served = map(ml.to_entity, AzureDeployer().manifest(plan))
    assert endpoint.auth_mode == "key" and served.instance_count == 2
    assert environment.inference_config.readiness_route.path == "/health"
    assert served.readiness_probe.period and served.liveness_probe.period


def test_vllm_gets_the_model_and_its_arguments_unchanged(wish, az):
    odd = 'it\'s "$HOME"\n${{ a }}'
    command = entry_point(AzureDeployer().manifest(wish("vllm", gpus=2, server_args=[odd])))
    az.rename(vllm := az.with_name("vllm")).write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    variables = {"PATH": f"{vllm.parent}:{os.defpath}", "AZUREML_MODEL_DIR": "/a mount"}
    got = subprocess.check_output(command, env=variables, text=True).split("\0")[:-1]
    assert got[:2] == ["serve", "/a mount/model"] and got[-1] == odd
    assert got[got.index("--tensor-parallel-size") + 1] == "2"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "my_model"}, "can't name an endpoint"),
        ({"nodes": 2}, "--replicas"),
        ({"gpus": 2}, "uses one GPU"),
        ({"server_args": ["--api-key", "x"]}, "Azure makes the endpoint's key"),
        ({"engine": "vllm", "machine": "h100", "gpus": 8}, "quota"),
        ({"name": "theirs"}, "made or changed elsewhere"),
        ({"name": "ours", "identity": IDENTITY}, "does not have job.identity"),
    ],
)
def test_refusals_come_before_anything_is_made(cloud, wish, options, message):
    cloud.create("onlineEndpoints/theirs", {"properties": {"authMode": "Key"}})
    cloud.create("onlineEndpoints/ours", {"properties": {"authMode": "Key"}, "tags": MANAGED_BY})
    with pytest.raises(sl.InputError, match=message):
        AzureDeployer().deploy(wish(**options))
    assert not cloud.writes()


def test_a_promoted_model_is_deployed_then_replaced(cloud, tiny, tmp_path, capsys):
    def deploy(seed):
        sl.promote(model=tiny(seed=seed), name="support", force=True, registry=tmp_path / "models")
        return sl.deploy("azureml", model="support", registry=tmp_path / "models", job=JOB)

    first = deploy(0)
    assert first["url"] == "https://support.eastus.inference.ml.azure.com"
    assert "get-credentials -n support -g group -w lab" in first["key_hint"]
    assert not capsys.readouterr().out and SIGNATURE not in json.dumps(cloud.held)
    served = cloud.held[f"{ENDPOINT}/deployments/{first['deployment']}"]["properties"]
    model, environment = (
        cloud.held[served[key].removeprefix(f"{WORKSPACE}/")]["properties"]
        for key in ("model", "environmentId")
    )
    folder = model["modelUri"].partition("/datastores/")[2].replace("/paths", "")
    assert folder.endswith("/model/") and "model.safetensors" in cloud.below(folder)
    context = environment["build"]["contextUri"].partition(f"{ACCOUNT}/")[2]
    assert cloud.blobs[f"{context}Dockerfile"].startswith(b"FROM team/stemloop:1\nENTRYPOINT [")

    cloud.asked.clear()
    second = deploy(1)
    assert cloud.writes()[-3:] == [
        ("PUT", f"/{ENDPOINT}/deployments/{second['deployment']}"),
        ("PUT", f"/{ENDPOINT}"),
        ("DELETE", f"/{ENDPOINT}/deployments/{first['deployment']}"),
    ]
    endpoint = cloud.held[ENDPOINT]["properties"]
    assert (endpoint["authMode"], endpoint["traffic"]) == ("Key", {second["deployment"]: 100})


def test_a_deployment_that_fails_leaves_things_as_they_were(cloud, wish, capsys, caplog):
    def fails(plan):
        cloud.fail("PUT", "/deployments/", *error(409, "The container crashed."))
        with pytest.raises(sl.StemloopError, match="container crashed"):
            AzureDeployer().deploy(plan)
        return {path: held for path, held in cloud.held.items() if path.startswith(ENDPOINT)}

    assert not fails(wish()) and "CUDA out of memory" in caplog.text
    name = AzureDeployer().deploy(wish())["deployment"]
    for plan in (wish(gpus=0), replace(wish(), replicas=3)):
        left = fails(plan)
        assert left.keys() == {ENDPOINT, f"{ENDPOINT}/deployments/{name}"}
        assert left[ENDPOINT]["properties"]["traffic"] == {name: 100}


def test_a_failed_deployment_that_was_left_behind_is_made_anew(cloud, wish):
    path = f"{ENDPOINT}/deployments/{AzureDeployer().deploy(wish())['deployment']}"
    cloud.held[path]["properties"]["provisioningState"] = "Failed"
    cloud.held[ENDPOINT]["properties"]["traffic"] = {}
    cloud.asked.clear()
    AzureDeployer().deploy(wish())
    assert cloud.writes() == [("DELETE", f"/{path}"), ("PUT", f"/{path}"), ("PUT", f"/{ENDPOINT}")]


@pytest.mark.slow
def test_the_containers_command_serves_whatever_the_gateway_does_with_the_key(wish, tiny, tmp_path):
    (tmp_path / "model").symlink_to(tiny())
    here = {"python": sys.executable, "0.0.0.0": "127.0.0.1", "8000": str(support.free_port())}
    command = [here.get(word, word) for word in entry_point(AzureDeployer().manifest(wish()))]
    assert b"only behind an endpoint" in subprocess.run(command, capture_output=True).stderr
    url, variables = f"http://127.0.0.1:{here['8000']}", {"AZUREML_MODEL_DIR": str(tmp_path)}
    asked = {"model": "support", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}
    with support.running(command, f"{url}/health", env=os.environ | variables) as process:
        gateway = {"Host": "support.eastus.inference.ml.azure.com"}
        with httpx2.Client(base_url=url, headers=gateway, timeout=120) as client:
            assert client.post("/v1/chat/completions", json=asked).json()["usage"]["prompt_tokens"]
            key = {"Authorization": "Bearer azures-key"}
            streamed = client.post(
                "/v1/chat/completions", json=asked | {"stream": True}, headers=key
            )
            assert streamed.text.endswith("data: [DONE]\n\n")
        process.terminate()
        assert process.wait(120) == 0
