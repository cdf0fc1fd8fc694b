import hashlib
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.file_download import _create_symlink, repo_folder_name
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from safetensors.torch import load_file
from support import CHATML, byte_tokenizer, read_jsonl, save_tiny
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
from stemloop.model.resolve import resolve_model


@pytest.fixture(autouse=True)
def registry(tmp_path, monkeypatch):
    monkeypatch.setenv("STEMLOOP_REGISTRY", str(tmp_path / "registry"))
    return tmp_path / "registry"


def verdict(tmp_path, model, baseline, says="pass"):
    sides = {
        side: {"model": resolve_model(str(name)).describe()}
        for side, name in (("candidate", model), ("baseline", baseline))
    }
    figures = {"metric": "reward", "difference": 0.2, "interval": [0.1, 0.3], "n": 9}
    content = {"format": 1, "kind": "gate", "verdict": says, **figures, **sides}
    (tmp_path / "gate.json").write_text(json.dumps(content))
    return tmp_path


def test_promotion_needs_a_pass_for_that_very_model(tiny, tmp_path, registry):
    new, old = tiny(seed=1), tiny()
    for evidence, cause in [
        (lambda: None, "needs evidence"),
        (lambda: verdict(tmp_path, old, new), "is not about"),
        (lambda: verdict(tmp_path, new, old, "inconclusive"), "is inconclusive"),
        (lambda: tmp_path / "none.json", "no such file"),
    ]:
        with pytest.raises(sl.InputError, match=cause):
            sl.promote(model=new, name="shop", verdict=evidence())
    assert not registry.exists()
    assert sl.promote(model=old, name="shop", force=True)["forced"]
    assert not sl.promote(model=new, name="shop", verdict=verdict(tmp_path, new, old))["forced"]
    assert sl.promote(model=new, name="shop", force=True)["action"] == "none"
    (entry,) = sl.models()["models"]
    assert [event["forced"] for event in entry["history"]] == [True, False]
    shown = CliRunner().invoke(app, ["models", "shop"]).stdout
    assert "forced" in shown and "pass: reward +0.200" in shown and "promote prod: 1 -> 2" in shown


def test_a_promotion_needs_a_win_over_the_version_that_it_replaces(tiny, tmp_path):
    sl.promote(model=tiny(), name="shop", force=True)
    new = {"model": tiny(seed=1), "verdict": verdict(tmp_path, tiny(seed=1), tiny("qwen3"))}
    with pytest.raises(sl.InputError, match=r"baseline is .*qwen3.*, and not shop@1"):
        sl.promote(name="shop", **new)
    assert len(sl.models("shop")["models"][0]["versions"]) == 1
    assert not sl.promote(name="shop@staging", **new)["forced"]  # which replaces nothing
    assert sl.promote(name="shop", force=True, **new)["forced"]


def test_a_version_keeps_its_baseline_and_the_settings_that_it_was_tested_with(job, tiny, tmp_path):
    sl.promote(model=tiny(), name="shop", force=True)
    options = {"env": lambda task, trace: 1.0, "data": job["data"], "max_new_tokens": 3}
    for out, model in {"new": tiny(seed=1), "old": "shop@prod"}.items():
        sl.evaluate(model=model, out=tmp_path / out, template_args={"mood": "calm"}, **options)
    sl.gate(candidate=tmp_path / "new", baseline=tmp_path / "old", min_gain=-0.5)
    sl.promote(model=tiny(seed=1), name="shop", verdict=tmp_path / "new")
    assert sl.models("shop")["models"][0]["versions"][1]["sampling"] == {
        "temperature": 0,
        "max_new_tokens": 3,
        "template_args": {"mood": "calm"},
        "precision": "auto",
    }
    shown = " ".join(CliRunner().invoke(app, ["models"]).stdout.split())
    assert "against shop@1" in shown and "100.0% -> 100.0%" in shown


def test_each_alias_is_served_as_it_was_tested(tiny, tmp_path):
    for alias, temperature in {"staging": 1, "prod": 0, "canary": 1}.items():
        file = verdict(tmp_path, tiny(), tiny(seed=1)) / "gate.json"
        content = json.loads(file.read_text())
        content["candidate"]["sampling"] = {"temperature": temperature}
        file.write_text(json.dumps(content))
        sl.promote(model=tiny(), name=f"shop@{alias}", verdict=file)
    (entry,) = sl.models()["models"]
    assert entry["aliases"] == {"staging": 1, "prod": 2, "canary": 1}
    assert [version["sampling"]["temperature"] for version in entry["versions"]] == [1, 0]
    assert sl.promote(model="shop@2", name="shop@canary", force=True)["version"] == 2


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-100])


def flip_a_bit(file):
    file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))


def test_damaged_weights_are_refused(tiny, tmp_path, registry):
    short = shutil.copytree(tiny(), tmp_path / "short")
    cut_short(short / "model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(tiny())
    model.save_pretrained(lacking := tmp_path / "lacking", max_shard_size="40KB")
    max(lacking.glob("*.safetensors")).unlink()
    for folder in (short, lacking):
        with pytest.raises(sl.InputError, match=r"model.*safetensors is damaged"):
            sl.promote(model=folder, name="shop", force=True)
    assert not registry.exists()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", cut_short),
        ("model.safetensors", flip_a_bit),
        ("tokenizer.json", Path.unlink),
        ("generation_config.json", cut_short),
        ("merges.txt", cut_short),
    ],
)
def test_promoting_the_intact_model_mends_a_damaged_copy(tiny, tmp_path, registry, name, damage):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "merges.txt").write_text("a b\n" * 99)
    sl.promote(model=model, name="shop", force=True)
    damage(copy := next(registry.glob(f"files/*/{name}")))
    assert sl.promote(model=model, name="shop", force=True)["version"] == 1
    assert copy.read_bytes() == (model / name).read_bytes()


def test_there_is_no_rolling_back_to_damaged_weights(tiny, registry):
    for seed in (0, 1):
        sl.promote(model=tiny(seed=seed), name="shop", force=True)
    cut_short(resolve_model("shop@1").folder / "model.safetensors")
    with pytest.raises(sl.InputError, match="is damaged"):
        sl.rollback("shop")
    assert sl.models("shop")["models"][0]["aliases"] == {"prod": 2}


def test_a_model_that_the_hub_delivered_by_xet_is_promoted(tiny, tmp_path, monkeypatch):
    cache, commit = tmp_path / "hub", "c" * 40
    repo = cache / repo_folder_name(repo_id="acme/tiny", repo_type="model")
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (repo / folder).mkdir(parents=True)
    (repo / "refs/main").write_text(commit)
    for file in Path(tiny()).iterdir():
        large = file.suffix == ".safetensors"
        etag = (hashlib.sha256 if large else hashlib.sha1)(file.read_bytes()).hexdigest()
        blob = str(shutil.copy(file, repo / "blobs" / etag))
        assert not large or publish_blob_to_shared_store(
            blob_path=blob, xet_hash="e" * 64, cache_dir=cache, expected_size=file.stat().st_size
        )
        _create_symlink(blob, str(repo / "snapshots" / commit / file.name))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    source = resolve_model("acme/tiny")
    assert (source.folder / "model.safetensors").resolve().name == "e" * 64
    sl.promote(model="acme/tiny", name="shop", force=True)
    assert (
        resolve_model("shop@prod").fingerprint
        == source.fingerprint
        == resolve_model(tiny()).fingerprint
    )
    # Runs and registries of format 1 know it by a hash over Xet's, and must still find it.
    names = ["chat_template.jinja", "config.json", None, "tokenizer.json", "tokenizer_config.json"]
    hashes = (
        hashlib.sha256(Path(tiny(), name).read_bytes()).hexdigest() if name else "e" * 64
        for name in names
    )
    assert source.matches(hashlib.sha256("".join(hashes).encode()).hexdigest())
    assert not source.matches(resolve_model(tiny(seed=1)).fingerprint)


def test_rollback_undoes_promotions_one_by_one(tiny):
    for model in (tiny(), tiny(seed=1), tiny("qwen3")):
        sl.promote(model=model, name="shop", force=True)
    assert sl.promote(model="shop@2", name="shop@staging", force=True)["version"] == 2
    assert [sl.rollback("shop")["version"] for _ in range(2)] == [2, 1]
    with pytest.raises(sl.InputError, match="no earlier version"):
        sl.rollback("shop")
    assert sl.models("shop")["models"][0]["aliases"] == {"prod": 1, "staging": 2}
    assert resolve_model("shop@prod").fingerprint == resolve_model(tiny()).fingerprint


def test_promotions_at_the_same_time_are_all_kept(tiny):
    models = [tiny(), tiny(seed=1), tiny("qwen3")]
    with ThreadPoolExecutor(3) as pool:
        done = pool.map(lambda model: sl.promote(model=model, name="shop", force=True), models)
    assert sorted(event["version"] for event in done) == [1, 2, 3]


def test_a_version_outlives_its_run_its_base_and_a_move(job, tmp_path, registry):
    base = shutil.copytree(job["model"], tmp_path / "base")
    first = sl.grpo(**job | {"model": base})
    second = sl.grpo(**job | {"model": first.path, "out": tmp_path / "second"})
    sl.promote(model=second.best or second.model, name="shop", force=True)
    found = sl.models()["models"][0]["versions"][0]["lineage"]
    assert [run["path"] for run in found["runs"]] == [str(second.path), str(first.path)]
    assert found["origin"]["name"] == str(base) and len(found["runs"][0]["data"]["sha256"]) == 64
    assert not list(registry.rglob("optimizer*"))
    for folder in (base, first.path, second.path):
        shutil.rmtree(folder)
    moved = registry.rename(tmp_path / "moved")
    third = sl.grpo(**job | {"model": "shop@prod", "registry": moved})
    assert json.loads((third.path / "manifest.json").read_text())["parent"] == "shop@1"
    assert sl.export(model=third.path, out=tmp_path / "merged").is_dir()


def test_an_adapter_with_another_scale_is_another_model(job, tmp_path):
    run = sl.grpo(**job)
    louder = shutil.copytree(run.model, tmp_path / "louder")
    settings = json.loads((louder / "adapter_config.json").read_text())
    (louder / "adapter_config.json").write_text(json.dumps(settings | {"lora_alpha": 320}))
    with pytest.raises(sl.InputError, match="is not about"):
        sl.promote(model=louder, name="shop", verdict=verdict(tmp_path, run.model, job["model"]))


def test_bad_names_and_folders(tiny, tmp_path, registry):
    for name in ("../up", "Shop", "a b", "shop@", "shop@3"):
        with pytest.raises(sl.InputError, match=r"not a registry name|never moves"):
            sl.promote(model=tiny(), name=name, force=True)
    with pytest.raises(sl.InputError, match="has no models"):
        resolve_model("shop@prod")
    with pytest.raises(sl.InputError, match="is not a registry"):
        sl.promote(model=tiny(), name="shop", force=True, registry=tiny())
    sl.promote(model=tiny(), name="shop", force=True)
    for name, cause in (
        ("shob@prod", "did you mean 'shop'"),
        ("shop@7", "there is no shop@7"),
        ("shop", "as shop@prod"),
    ):
        with pytest.raises(sl.InputError, match=cause):
            resolve_model(name)
    for found in ("0", '"1"', "null"):
        (registry / "registry.json").write_text(f'{{"format": {found}}}')
        with pytest.raises(sl.InputError, match="is damaged: its format"):
            resolve_model("shop@prod")
    (registry / "registry.json").write_text('{"format": 2}')
    with pytest.raises(sl.InputError, match="newer Stemloop"):
        sl.models()


def test_an_export_has_the_template_and_its_variables_as_trained(job, tmp_path):
    model = save_tiny(tmp_path / "model", "llama")
    byte_tokenizer("{{ 'plain' if mood is not defined else mood }}" + CHATML).save_pretrained(model)
    run = sl.grpo(
        **job
        | {
            "model": model,
            "env": "triage",
            "data": None,
            "eval_data": None,
            "eval_limit": 1,
            "steps": 1,
        },
        template_args={"mood": "calm"},
    )
    tokenizer = AutoTokenizer.from_pretrained(sl.export(model=run.path, out=tmp_path / "merged"))
    row = read_jsonl(run.path / "rollouts/eval-000000.jsonl")[0]
    chat = {
        "conversation": row["messages"][:-1],
        "tools": row["tools"],
        "add_generation_prompt": True,
    }
    assert tokenizer.apply_chat_template(**chat)["input_ids"] == row["turns"][0]["prompt"]
    assert tokenizer.apply_chat_template(**chat, mood="sad", tokenize=False).startswith("sad")


@pytest.mark.slow
def test_real_mlflow_loads_and_runs_an_export_without_stemloop(job, tmp_path):
    run = sl.grpo(**job)
    folder = sl.export(model=run.path, out=tmp_path / "mlflow", format="mlflow")
    assert not [path for path in folder.rglob("*") if path.suffix in (".pkl", ".bin", ".pyc")]
    rows = read_jsonl(run.path / "rollouts/eval-000002.jsonl")
    requests = [{"messages": row["messages"][:-1], "stream": False} for row in rows]
    program = (
        "import json, sys; sys.modules['stemloop'] = None; import mlflow.pyfunc as p; "
        f"print(json.dumps(p.load_model(sys.argv[1]).predict({requests!r}, dict(max_tokens=6))))"
    )
    moved = folder.rename(tmp_path / "elsewhere")
    answers = json.loads(subprocess.check_output([sys.executable, "-c", program, moved]))
    assert [a["choices"][0]["message"] for a in answers] == [row["messages"][-1] for row in rows]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_export_in_half_precision_is_the_exact_one_rounded(tiny, tmp_path, dtype):
    exact, half = (
        load_file(sl.export(model=tiny(), out=tmp_path / own, dtype=own) / "model.safetensors")
        for own in ("float32", dtype)
    )
    rounded = {name: tensor.to(getattr(torch, dtype)) for name, tensor in exact.items()}
    torch.testing.assert_close(half, rounded, rtol=0, atol=0)
