import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from support import CHATML, byte_tokenizer, read_jsonl, save_tiny
from transformers import AutoTokenizer
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
from stemloop.model.sources import locate


@pytest.fixture(autouse=True)
def registry(tmp_path, monkeypatch):
    monkeypatch.setenv("STEMLOOP_REGISTRY", str(tmp_path / "registry"))
    return tmp_path / "registry"


def verdict(tmp_path, model, baseline, says="pass"):
    sides = {
        side: {"model": {"sha256": locate(str(name)).fingerprint}}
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


def test_a_verdict_against_another_baseline_is_pointed_out(tiny, tmp_path, caplog):
    sl.promote(model=tiny(), name="shop", force=True)
    sl.promote(
        model=tiny(seed=1), name="shop", verdict=verdict(tmp_path, tiny(seed=1), tiny("qwen3"))
    )
    assert "baseline is not shop@prod" in caplog.text


def test_rollback_undoes_promotions_one_by_one(tiny):
    for model in (tiny(), tiny(seed=1), tiny("qwen3")):
        sl.promote(model=model, name="shop", force=True)
    assert sl.promote(model="shop@2", name="shop@staging", force=True)["version"] == 2
    assert [sl.rollback("shop")["version"] for _ in range(2)] == [2, 1]
    with pytest.raises(sl.InputError, match="no earlier version"):
        sl.rollback("shop")
    assert sl.models("shop")["models"][0]["aliases"] == {"prod": 1, "staging": 2}
    assert locate("shop@prod").fingerprint == locate(tiny()).fingerprint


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
    # A run of the first release knew it by its files alone, and still resumes.
    job |= {"model": run.path, "out": tmp_path / "next"}
    manifest = sl.grpo(**job).path / "manifest.json"
    source = locate(run)
    manifest.write_text(manifest.read_text().replace(source.fingerprint, source.files_hash))
    assert sl.grpo(**job | {"steps": 3}).metrics[-1]["step"] == 3


def test_bad_names_and_folders(tiny, tmp_path, registry):
    for name in ("../up", "Shop", "a b", "shop@", "shop@3"):
        with pytest.raises(sl.InputError, match=r"not a registry name|never moves"):
            sl.promote(model=tiny(), name=name, force=True)
    with pytest.raises(sl.InputError, match="has no models"):
        locate("shop@prod")
    with pytest.raises(sl.InputError, match="is not a registry"):
        sl.promote(model=tiny(), name="shop", force=True, registry=tiny())
    sl.promote(model=tiny(), name="shop", force=True)
    for name, cause in (
        ("shob@prod", "did you mean 'shop'"),
        ("shop@7", "there is no shop@7"),
        ("shop", "as shop@prod"),
    ):
        with pytest.raises(sl.InputError, match=cause):
            locate(name)
    for found in ("0", '"1"', "null"):
        (registry / "registry.json").write_text(f'{{"format": {found}}}')
        with pytest.raises(sl.InputError, match="is damaged: its format"):
            locate("shop@prod")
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
