"""Which layers an adapter reaches, and that plain peft computes the same with it."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import policy_of
from tiny_models import UNFUSED

import stemloop as sl
from stemloop.backends.engines.compatibility import check_servable, without_experts
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.loading import load_policy
from stemloop.model.resolve import ADAPTER_CONFIG, ADAPTER_WEIGHTS, resolve_model
from stemloop.sessions.worker import SAFE_SETTINGS

IDS = torch.tensor([[0, 40, 200, 9, 77, 5, 31, 8]])
CPU = BackendConfig(device="cpu", prefix_tree=False)


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def load_whole(folder):
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(transformers, name).from_pretrained(str(folder), use_kernels=False)


def load_text_only(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)


def ours(folder, lora=None):
    return load_policy(resolve_model(folder), None, CPU, lora)


def adapted_layers(folder, targets=None):
    """The last two parts of each adapted layer's name."""
    tuner = ours(folder, LoraConfig(rank=2, targets=targets)).model.base_model
    names = tuner.targeted_module_names + tuner.targeted_parameter_names
    return {".".join(name.split(".")[-2:]) for name in names}


def save_with_peft(model, folder, **settings):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    adapted = peft.get_peft_model(model, settings).eval()
    adapted.save_pretrained(folder)
    return logits(adapted)


@pytest.mark.parametrize("family", ["gemma3", *UNFUSED])
def test_the_default_adapter_loads_here_and_in_peft_and_exports_whole(tiny, tmp_path, family):
    policy = policy_of(base := tiny(family), prefix_tree=False)
    policy.save(folder := tmp_path / "adapter")
    wanted, plain = logits(policy.model), load_whole(base)
    assert (logits(plain) - wanted).abs().max() > 0.01
    torch.testing.assert_close(logits(ours(folder).model), wanted)
    in_peft = peft.PeftModel.from_pretrained(plain, folder)
    torch.testing.assert_close(logits(in_peft), wanted, atol=1e-4, rtol=0)
    assert not in_peft.peft_config["default"].rank_pattern

    out = sl.export(model=folder, out=tmp_path / "merged")
    torch.testing.assert_close(logits(load_whole(out)), wanted, atol=2e-4, rtol=0)
    before, after = load_file(f"{base}/model.safetensors"), load_file(out / "model.safetensors")
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    frozen = ("vision", "visual", "projector", "router", ".gate.weight", "expert_gate", "lm_head")
    assert not [name for name in changed if any(part in name for part in frozen)]
    experts = {n for n in before if ".experts." in n or "moe.input_linear" in n}
    assert {name for name in experts if "bias" not in name} <= changed


def test_a_dense_model_has_peft_s_usual_settings(tiny, tmp_path):
    policy_of(tiny(), prefix_tree=False).save(tmp_path)
    saved = json.loads((tmp_path / ADAPTER_CONFIG).read_text())
    layers = "q", "k", "v", "o", "gate", "up", "down"
    assert set(saved["target_modules"]) == {f"{name}_proj" for name in layers}
    assert saved["target_parameters"] is None and saved["exclude_modules"] is None


@pytest.mark.parametrize(
    ("family", "targets", "layers"),
    [
        ("qwen3_moe", ["experts"], {"experts.gate_up_proj", "experts.down_proj"}),
        ("qwen3_5_moe", ["experts"], {"experts.gate_up_proj", "experts.down_proj"}),
        ("qwen3_moe", ["up_proj", "down_proj"], {"mlp.up_proj", "mlp.down_proj"}),
        ("qwen3_next", ["down_proj"], {"shared_expert.down_proj"}),
        ("gemma4", ["q_proj"], {"self_attn.q_proj"}),
    ],
)
def test_targets_name_the_experts_or_leave_them_out(tiny, family, targets, layers):
    assert adapted_layers(tiny(family), targets) == layers


@pytest.mark.parametrize(
    ("family", "target"), [("llama", "experts"), ("gemma3", "fc1"), ("nemotron_h", "out_proj")]
)
def test_a_target_that_would_learn_nothing_is_refused(tiny, family, target):
    with pytest.raises(sl.InputError, match=rf"lora\.targets.*{target}"):
        adapted_layers(tiny(family), [target])


def test_an_adapter_on_parameters_other_than_experts_must_be_merged(tiny, tmp_path):
    save_with_peft(load_whole(tiny("qwen3_moe")), tmp_path, target_modules="all-linear")
    with pytest.raises(sl.InputError, match=r"gate\.weight.*stemloop export"):
        ours(tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_peft_also_loads_our_adapter_on_a_model_without_its_tower(tiny, tmp_path, family):
    (policy := policy_of(tiny(family), prefix_tree=False)).save(tmp_path)
    in_peft = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, dtype="float32")
    assert not hasattr(in_peft.get_base_model().model, "visual")
    torch.testing.assert_close(logits(in_peft), logits(policy.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "load", "targets"),
    [
        ("gemma3", load_whole, ["q_proj", "fc1"]),
        ("qwen3_5", load_whole, "all-linear"),
        ("qwen3_5", load_text_only, ["q_proj", "in_proj_qkv"]),
        ("qwen3_next", load_whole, ["gate_proj", "up_proj", "down_proj"]),
    ],
)
def test_adapters_that_peft_saved_load_and_export(tiny, tmp_path, family, load, targets):
    wanted = save_with_peft(load(tiny(family)), tmp_path / "adapter", target_modules=targets)
    policy = ours(tmp_path / "adapter")
    torch.testing.assert_close(logits(policy.model), wanted, atol=1e-4, rtol=0)
    policy.save(tmp_path / "again")
    again = peft.PeftModel.from_pretrained(load_whole(tiny(family)), tmp_path / "again")
    torch.testing.assert_close(logits(again), wanted, atol=1e-4, rtol=0)
    out = sl.export(model=tmp_path / "adapter", out=tmp_path / "merged")
    torch.testing.assert_close(logits(load_whole(out)), wanted, atol=1e-3, rtol=0)


def test_weights_that_the_settings_leave_out_are_not_dropped(tiny, tmp_path):
    save_with_peft(load_whole(tiny()), tmp_path, target_modules=["q_proj", "v_proj"])
    settings = json.loads((file := tmp_path / ADAPTER_CONFIG).read_text())
    file.write_text(json.dumps(settings | {"target_modules": ["q_proj"]}))
    with pytest.raises(sl.InputError, match=r"does not adapt.*v_proj"):
        ours(tmp_path)


def test_a_run_resumes_with_the_layers_and_names_that_it_began_with(tiny, job, tmp_path):
    """The checkpoint is made to look as if the default had been q_proj, on the text model alone."""
    job |= {"model": tiny("qwen3_5_moe"), "backend.prefix_tree": False, "eval_data": None}
    job |= {"lora.targets": ["q_proj"]}
    wanted = load_file(sl.grpo(**job | {"out": tmp_path / "whole"}).model / ADAPTER_WEIGHTS)
    sl.grpo(**job | {"steps": 1, "out": tmp_path / "first"})
    sl.grpo(**job | {"steps": 1, "lora.targets": None})
    (old,), (checkpoint,) = (tmp_path.glob(f"{run}/checkpoints/*") for run in ("first", "run"))
    shutil.copy(old / ADAPTER_CONFIG, checkpoint)
    for file in old.glob("*.safetensors"):
        tensors = {k.replace(".language_model", ""): v for k, v in load_file(file).items()}
        save_file(tensors, checkpoint / file.name)
    resumed = sl.grpo(**job | {"lora.targets": None})
    torch.testing.assert_close(load_file(resumed.model / ADAPTER_WEIGHTS), wanted)


def test_a_session_keeps_the_targets_of_an_uploaded_adapter(tiny, tmp_path):
    policy = policy_of(tiny("qwen3_5_moe"), prefix_tree=False)
    policy.save(tmp_path)
    settings = json.loads((file := tmp_path / ADAPTER_CONFIG).read_text())
    kept = {key: settings[key] for key in (*SAFE_SETTINGS, "base_model_name_or_path")}
    file.write_text(json.dumps(kept))
    torch.testing.assert_close(logits(ours(tmp_path).model), logits(policy.model))


def test_an_engine_is_given_no_adapter_that_it_may_ignore(tiny, job, tmp_path, caplog):
    engine = {"backend.engine": "vllm", "backend.engine_python": "python"}
    policy_of(base := tiny("qwen3_moe"), prefix_tree=False).save(tmp_path / "experts")
    for options in ({"model": tmp_path / "experts"}, {"model": base, "lora.targets": ["experts"]}):
        with pytest.raises(sl.InputError, match=r"vllm can't .* fused experts"):
            sl.grpo(**job | engine | options)
    lora = without_experts(resolve_model(base), LoraConfig(), "vllm")
    assert "leaves the experts frozen" in caplog.text
    dense = {name for name in adapted_layers(base) if not name.startswith("experts")}
    assert adapted_layers(base, lora.targets) == dense

    save_with_peft(load_text_only(tiny("qwen3_5")), tmp_path / "text", target_modules=["q_proj"])
    with pytest.raises(sl.InputError, match="without the model's towers"):
        check_servable(resolve_model(tmp_path / "text"), None, "vllm")
