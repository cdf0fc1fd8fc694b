"""Full weights are saved as whole as the checkpoint that they came from, and are restored."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import CHATML, byte_tokenizer, policy_of
from tiny_models import QWEN_VISION, SIZES, UNFUSED

import stemloop as sl
from stemloop.model.pretrained import load_hf_config, load_tokenizer
from stemloop.model.resolve import resolve_model
from stemloop.model.untrained_tokens import _read_lm_head
from stemloop.release.mlflow_packaging import import_pyfunc


def tensors_of(folder):
    files = Path(folder).glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def train(policy):
    for parameter in policy.decoder.parameters():
        parameter.data = parameter.data + 0.5
    return policy


@pytest.mark.parametrize("family", ["gemma3", *UNFUSED])
def test_full_weights_keep_their_names_and_are_restored(tiny, tmp_path, family):
    trained, fresh = (policy_of(tiny(family), rank=0, prefix_tree=False) for _ in range(2))
    train(trained).save(tmp_path)
    assert tensors_of(tmp_path).keys() == tensors_of(tiny(family)).keys()
    fresh.restore(tmp_path)
    torch.testing.assert_close(fresh.model.state_dict(), trained.model.state_dict())
    assert torch.equal(_read_lm_head(resolve_model(tmp_path)), trained.lm_head.weight)


def test_a_checkpoint_without_the_tower_is_restored(tiny, tmp_path):
    text = transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen3_5", seed=1))
    text.save_pretrained(tmp_path)
    policy = policy_of(tiny("qwen3_5"), rank=0, prefix_tree=False)
    tower = {name: t.clone() for name, t in policy.model.model.visual.state_dict().items()}
    policy.restore(tmp_path)
    torch.testing.assert_close(policy.decoder.state_dict(), text.model.state_dict())
    torch.testing.assert_close(policy.model.model.visual.state_dict(), tower)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
def test_an_export_has_the_tower_the_processor_and_the_mtp_head(tiny, job, tmp_path, rank):
    base = shutil.copytree(tiny("qwen3_5"), tmp_path / "base")
    before = {name: tensor.bfloat16() for name, tensor in tensors_of(base).items()}
    before["mtp.fc.weight"] = torch.randn(32, 64).bfloat16()
    save_file(before, base / "model.safetensors", {"format": "pt"})
    (base / "preprocessor_config.json").write_text('{"patch_size": 2}')
    options = {"model": base, "lora.rank": rank, "steps": 1, "backend.prefix_tree": False}
    run = sl.grpo(**job | options | {"eval_data": None})
    out = sl.export(model=run.path, out=tmp_path / "out", dtype="bfloat16")
    after = tensors_of(out)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert before.keys() == after.keys() == index["weight_map"].keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and not [name for name in changed if "visual" in name or "mtp" in name]
    assert (out / "preprocessor_config.json").read_text() == '{"patch_size": 2}'
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(out)
    assert {p.dtype for p in loaded.parameters()} == {torch.bfloat16}
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16


def test_qwen_vl_trains_as_a_text_model(job, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen3VLConfig(
        text_config=SIZES | {"rope_parameters": rope},
        vision_config=QWEN_VISION | {"deepstack_visual_indexes": [0]},
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "vl")
    byte_tokenizer().save_pretrained(tmp_path / "vl")
    run = sl.grpo(**job | {"model": tmp_path / "vl", "steps": 1, "eval_data": None})
    assert run.metrics[-1]["logprob_gap"] < 1e-3 < run.metrics[-1]["grad_norm"]


@pytest.mark.parametrize("model_type", ["blip-2", "paligemma", "kosmos-2", "florence2", "clip"])
def test_a_model_that_cannot_run_on_text_alone_is_refused(tmp_path, model_type):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(sl.InputError, match=f"{model_type} model, not a causal one"):
        load_hf_config(resolve_model(tmp_path))


def test_the_processor_s_chat_template_serves_if_the_tokenizer_has_none(tiny, tmp_path):
    base = shutil.copytree(tiny("mistral3"), tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    assert load_tokenizer(resolve_model(base)).chat_template == CHATML


def test_a_model_with_a_tower_runs_in_mlflow(tiny, tmp_path):
    out = sl.export(model=tiny("mistral3"), out=tmp_path / "out", format="mlflow")
    reply = import_pyfunc().load_model(str(out)).predict("Hi", params={"max_tokens": 2})
    assert reply["choices"][0]["message"]["role"] == "assistant"


def test_gguf_of_another_family_says_what_to_do_instead(tiny, tmp_path):
    with pytest.raises(sl.InputError, match=r"qwen3_5 model, not one of .*convert_hf_to_gguf"):
        sl.export(model=tiny("qwen3_5"), out=tmp_path / "out", format="gguf")
