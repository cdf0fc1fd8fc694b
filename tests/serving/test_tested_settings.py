"""A version is served with the settings that it was tested with."""

import json
import time

import pytest
import torch
import yaml
from safetensors import safe_open
from support import CHATML, byte_tokenizer, read_jsonl, save_tiny
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
from stemloop.launchers.kubernetes.deploy import KubernetesDeployer
from stemloop.serving import served_model as models
from stemloop.serving.config import SamplingSettings, ServeConfig

ASK = {"model": "shop", "messages": [{"role": "user", "content": "hello"}]}
TESTED = {"temperature": 0.0, "max_new_tokens": 5, "template_args": {"lead": 'é "$x" #1'}}
TESTED["precision"] = "bfloat16"


@pytest.fixture
def promote(tmp_path, monkeypatch):
    monkeypatch.setenv("STEMLOOP_REGISTRY", str(tmp_path / "registry"))
    monkeypatch.setattr(models, "POLL_SECONDS", 0.02)

    def make(sampling, seed=0):
        folder = save_tiny(tmp_path / f"model-{seed}", "llama", seed)
        byte_tokenizer("{{ lead }}" + CHATML).save_pretrained(folder)
        sl.promote(model=folder, name="shop", force=True)
        entry = json.loads((file := tmp_path / "registry/models/shop.json").read_text())
        entry["versions"][-1]["sampling"] = sampling
        (scratch := tmp_path / "entry.json").write_text(json.dumps(entry))
        scratch.replace(file)

    return make


def shown(client):
    return client.models.retrieve("shop").sampling


def test_requests_get_them_unless_they_say_otherwise(start, promote, tmp_path, caplog, monkeypatch):
    loaded, real = [], models.ModelWatcher._load
    monkeypatch.setattr(
        models.ModelWatcher, "_load", lambda *a: loaded.append(real(*a)) or loaded[-1]
    )
    promote(TESTED)
    with caplog.at_level("INFO", "stemloop"):
        client = start(model="shop@prod", record=tmp_path / "record.jsonl", max_context=60)
    assert shown(client) == TESTED and '"temperature": 0.0, "max_new_tokens": 5' in caplog.text
    assert loaded[0].sampler.policy.model.dtype == torch.bfloat16

    def replies(**fields):
        answer = client.chat.completions.create(**ASK | fields, n=4, seed=0)
        return len({c.message.content for c in answer.choices}), answer.usage

    kinds, usage = replies()
    assert (kinds, usage.completion_tokens) == (1, 4 * 5)
    assert {row["meta"]["temperature"] for row in read_jsonl(tmp_path / "record.jsonl")} == {0}
    assert replies(temperature=1)[0] == 4 and replies(max_tokens=7)[1].completion_tokens == 4 * 7
    assert client.completions.create(model="shop", prompt="a").usage.completion_tokens == 5
    assert client.completions.create(model="shop", prompt="a" * 58).usage.completion_tokens == 2

    promote({"max_new_tokens": 3}, seed=1)
    wanted = {"temperature": 1.0, "max_new_tokens": 3, "template_args": {}, "precision": "auto"}
    deadline = time.monotonic() + 60
    while shown(client) != wanted:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    lead = len(TESTED["template_args"]["lead"].encode())
    kinds, later = replies()
    assert (kinds, later.prompt_tokens) == (4, usage.prompt_tokens - lead)
    assert loaded[-1].sampler.policy.model.dtype == torch.float32


def test_an_option_of_serve_wins():
    tested = SamplingSettings(**TESTED | {"precision": "4bit"})
    assert ServeConfig(model="m").with_defaults(tested).sampling == tested
    own = {"temperature": 1, "template_args": {"more": 1}, "backend": {"dtype": "auto"}}
    assert ServeConfig(model="m", **own).with_defaults(tested).sampling.model_dump() == {
        "temperature": 1,
        "max_new_tokens": 5,
        "template_args": TESTED["template_args"] | {"more": 1},
        "precision": "auto",
    }


def test_damaged_settings_are_refused(start, promote):
    promote({"temperature": "hot"})
    with pytest.raises(sl.InputError, match=r"shop@1 is damaged: sampling\.temperature"):
        start(model="shop@prod")


def command_of(target, engine, **job):
    found = sl.deploy(target, model="shop", engine=engine, job=job, dry_run=True)["manifest"]
    if target == "azureml":
        return json.loads(found[1]["description"].partition("ENTRYPOINT ")[2])
    (container,) = found[0]["spec"]["template"]["spec"]["containers"]
    return [word.replace("$$", "$") for word in container["command"]]


@pytest.mark.parametrize("target", ["kubernetes", "azureml"])
def test_a_deployment_gets_them(promote, target, monkeypatch):
    promote(TESTED)
    seen = []
    monkeypatch.setattr(sl, "serve", lambda on_ready, **options: seen.append(options))
    for own in ([], ["--set", "temperature=0.5"]):
        words = command_of(target, "stemloop", server_args=own)
        command = ["serve", "--model", "m", *words[words.index("--name") :]]
        assert CliRunner().invoke(app, command).exit_code == 0
    assert [ServeConfig(**options).sampling.model_dump() for options in seen] == [
        TESTED,
        TESTED | {"temperature": 0.5},
    ]
    flags = dict(zip(words := command_of(target, "vllm"), words[1:], strict=False))
    defaults = json.loads(flags["--override-generation-config"])
    assert defaults == {"temperature": 0, "max_new_tokens": 5} and flags["--dtype"] == "bfloat16"
    assert json.loads(flags["--default-chat-template-kwargs"]) == TESTED["template_args"]


@pytest.mark.parametrize(
    ("precision", "gpus", "dtype"),
    [("auto", 0, "F32"), ("auto", 1, "BF16"), ("float32", 1, "F32"), ("4bit", 1, None)],
)
def test_weights_are_deployed_in_the_type_that_they_are_served_in(
    promote, monkeypatch, precision, gpus, dtype
):
    def deploy(self, plan):
        with safe_open(plan.folder / "model.safetensors", "pt") as saved:
            return {"dtype": saved.get_slice("model.norm.weight").get_dtype()}

    monkeypatch.setattr(KubernetesDeployer, "check", lambda *_: None)
    monkeypatch.setattr(KubernetesDeployer, "deploy", deploy)
    promote({"precision": precision})
    if dtype:
        assert sl.deploy("kubernetes", model="shop", job={"gpus": gpus})["dtype"] == dtype
    else:
        with pytest.raises(sl.InputError, match="was tested in 4 bits"):
            sl.deploy("kubernetes", model="shop", job={"gpus": gpus})


def test_a_launched_server_gets_them(promote, tmp_path):
    promote(TESTED)
    job = {"command": "serve", "gpus": 0, "secrets": {"STEMLOOP_API_KEY": "KEY"}}
    (file := tmp_path / "job.yaml").write_text(yaml.dump({"model": "shop@prod", "job": job}))
    sent = sl.launch("ray", config=file, dry_run=True)["config"]
    del sent["job"]
    assert ServeConfig(**sent).sampling.model_dump() == TESTED
