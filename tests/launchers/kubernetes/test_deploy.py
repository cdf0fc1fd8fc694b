"""Against a real API server, with its Deployment controller."""

import json

import httpx2
import pytest
import support
from launchers.kubernetes.plane import until
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
from stemloop.launchers.kubernetes.volume import Volume

pytestmark = pytest.mark.service

MADE = {"Deployment/help-desk", "Service/help-desk-api", "Secret/help-desk-key"}


def deploy(replicas=1, **job):
    return sl.deploy(
        "kubernetes", model="help_desk", replicas=replicas, job={"image": "a:1", "gpus": 0, **job}
    )


def test_a_deployed_model_answers_to_its_key(promoted, space, node, tmp_path):
    port = support.free_port()
    here = f'job.server_args=["--host", "127.0.0.1", "--port", "{port}"]'
    command = "deploy kubernetes --model help_desk --image a:1 --gpus 0 --set"
    result = CliRunner().invoke(app, [*command.split(), here])
    assert result.exit_code == 0, result.output
    assert f"deployed help_desk@1 at http://help-desk-api.{space.name}.svc:8000" in result.stdout
    assert space.made() == MADE

    [pod] = until(lambda: space.all("Pod"))
    server = node.container(space, pod["spec"], tmp_path / "pod")
    key, url = server.variables["STEMLOOP_API_KEY"], f"http://127.0.0.1:{port}"
    assert len(key) > 32 and key not in result.output + json.dumps(pod)
    kinds = ("startup", "readiness", "liveness")
    [health] = {server.spec[f"{kind}Probe"]["httpGet"]["path"] for kind in kinds}
    question = {"model": "help_desk", "messages": [{"role": "user", "content": "hi"}]}
    with support.running(server.command, url + health, env=server.env):
        answers = [
            httpx2.post(
                f"{url}/v1/chat/completions",
                json=question | {"max_tokens": 3},
                headers=headers,
                trust_env=False,
                timeout=120,
            )
            for headers in ({}, {"Authorization": f"Bearer {key}"})
        ]
    assert [answer.status_code for answer in answers] == [401, 200]

    space.plane.call("DELETE", space.path("Deployment", "help-desk"))
    until(lambda: not space.made())


def test_deploying_again_changes_the_model_and_keeps_the_key_and_address(promoted, space, tiny):
    def state():
        server = space.get("Deployment", "help-desk")["spec"]
        model = server["template"]["metadata"]["annotations"]["stemloop/model"]
        kept = (
            space.get("Secret", "help-desk-key")["data"],
            space.get("Service", "help-desk-api")["spec"],
        )
        return model, server["strategy"]["type"], kept

    deploy(replicas=2)
    model, strategy, kept = state()
    assert (model, strategy) == ("help_desk@1", "RollingUpdate")
    sl.promote(model=tiny(seed=1), name="help_desk", force=True)
    space.add_claim("single", "ReadWriteOnce")
    with pytest.raises(sl.InputError, match="ReadWriteMany"):
        deploy(replicas=2, volume="single")
    deploy(volume="single")
    assert state() == ("help_desk@2", "Recreate", kept)


def test_your_own_key_and_a_failed_update(promoted, space, tiny, monkeypatch):
    done = deploy(secrets={"STEMLOOP_API_KEY": "keys/hub"})
    assert "secret keys -o jsonpath='{.data.hub}'" in done["key_hint"]
    before = space.get("Deployment", "help-desk")["spec"]
    assert space.made() == MADE - {"Secret/help-desk-key"}

    def copy_while_it_is_used_up(*arguments):
        space.add("Secret", "last")
        return upload(*arguments)

    upload = Volume.upload
    space.add_quota({"secrets": "2"})
    monkeypatch.setattr(Volume, "upload", copy_while_it_is_used_up)
    sl.promote(model=tiny(seed=1), name="help_desk", force=True)
    with pytest.raises(sl.InputError, match="exceeded quota"):
        deploy()
    assert space.get("Deployment", "help-desk")["spec"] == before
