"""Checkpoints that are published quantised train on their exact values, or are refused."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import policy_of, write_jsonl

import stemloop as sl
from stemloop.model import hardware, quantised
from stemloop.model.resolve import resolve_model

IDS = torch.tensor([[0, 40, 200, 9, 77, 5]])
WEIGHTS = "model.safetensors"
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [8, 8], "activation_scheme": "dynamic"}
FP8_TENSORS = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}


@torch.no_grad()
def logits(folder):
    return policy_of(folder, trained=False, prefix_tree=False).model(input_ids=IDS).logits


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def fp8(block, scale_name="weight_scale_inv"):
    """With no `block`, one scale for each tensor, and one for its input, as Mistral publishes."""

    def encode(name, weight):
        if not name.endswith("_proj.weight") or "vision" in name or "in_proj" in name:
            return None
        grid = [-(-size // block) for size in weight.shape] if block else []
        scale = spread = 0.01 + 0.01 * torch.rand(grid)
        if block:
            spread = torch.kron(scale, torch.ones(block, block))[: len(weight), : weight.shape[1]]
        packed, stem = (weight / spread).to(torch.float8_e4m3fn), name.removesuffix("weight")
        stored = {name: packed, stem + scale_name: scale}
        stored |= {} if block else {stem + "activation_scale": torch.tensor(0.5)}
        return stored, packed.float() * spread

    return encode


def mxfp4(name, weight):
    """Two 4-bit values in a byte, and a power of two for each 32 inputs."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    powers = torch.randint(-5, -3, codes.shape[:-1])
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
    values = (FP4[codes] * 2.0 ** powers[..., None]).flatten(2).transpose(1, 2).contiguous()
    return {f"{name}_blocks": blocks, f"{name}_scales": (powers + 127).byte()}, values


def quantise(model, tmp_path, encode, settings):
    """A quantised copy of the model, and a plain copy with the same values."""
    torch.manual_seed(0)
    small, plain = (shutil.copytree(model, tmp_path / name) for name in ("small", "plain"))
    stored, values = {}, {}
    for name, weight in load_file(f"{model}/model.safetensors").items():
        parts, values[name] = encode(name, weight) or ({name: weight}, weight)
        stored |= parts
    assert len(stored) > len(values)
    save_file(stored, small / WEIGHTS, {"format": "pt"})
    save_file(values, plain / WEIGHTS, {"format": "pt"})
    edit_config(small, quantization_config=settings)
    return small, plain


@pytest.mark.parametrize(
    ("family", "encode", "settings", "rank"),
    [
        ("gpt_oss", mxfp4, {"quant_method": "mxfp4"}, 4),
        ("gpt_oss", mxfp4, {"quant_method": "mxfp4"}, 0),
        ("qwen3_moe", fp8(8), FP8_BLOCKS, 0),
        ("qwen3_5_moe", fp8(8), FP8_BLOCKS, 4),
        ("mistral3", fp8(None), FP8_TENSORS, 4),
    ],
)
def test_it_trains_resumes_and_exports_as_its_plain_twin(
    tiny, tmp_path, family, encode, settings, rank
):
    model = tiny(family, intermediate_size=64) if family == "gpt_oss" else tiny(family)
    small, plain = quantise(model, tmp_path, encode, settings)
    torch.testing.assert_close(logits(small), logits(plain))
    data = write_jsonl(tmp_path / "data.jsonl", [{"prompt": "Hi", "completion": "Hello"}])
    job = {"data": data, "lr": 1e-2, "lora.rank": rank, "optim.schedule": "constant"}
    job |= {"optim.warmup_steps": 0, "backend": {"device": "cpu", "prefix_tree": False}}
    twin = sl.sft(model=plain, out=tmp_path / "twin", epochs=2, **job)
    sl.sft(model=small, out=tmp_path / "run", epochs=1, **job)
    run = sl.sft(model=small, out=tmp_path / "run", epochs=2, **job)
    out = sl.export(model=run.path, out=tmp_path / "out")
    torch.testing.assert_close(logits(out), logits(twin.path), atol=1e-3, rtol=0)
    assert (logits(out) - logits(plain)).abs().max() > 0.1
    assert "quantization_config" not in (out / "config.json").read_text()
    assert resolve_model(out).stored_tensors().keys() == load_file(plain / WEIGHTS).keys()


def test_an_export_does_not_announce_a_quantised_mtp_head_that_it_lacks(tiny, tmp_path):
    small, _ = quantise(tiny("glm4_moe"), tmp_path, fp8(8), FP8_BLOCKS)
    assert transformers.AutoConfig.from_pretrained(small).num_nextn_predict_layers == 1
    out = sl.export(model=small, out=tmp_path / "out")
    assert transformers.AutoConfig.from_pretrained(out).num_nextn_predict_layers == 0


def test_the_memory_check_counts_the_dequantised_weights(tiny, tmp_path, monkeypatch):
    small, _ = quantise(tiny(), tmp_path, fp8(8), FP8_BLOCKS)
    stored = (small / WEIGHTS).stat().st_size
    monkeypatch.setattr(hardware, "free_bytes", lambda _: stored)
    with pytest.raises(sl.InputError, match="too little memory"):
        logits(small)


@pytest.mark.parametrize(
    ("encode", "settings", "message"),
    [
        (fp8(None, "weight_scale"), FP8_TENSORS, "layout that can't be loaded"),
        (fp8(8), None, "layout that can't be loaded"),
        (fp8(30), FP8_BLOCKS | {"weight_block_size": [30, 30]}, "whole number of FP8 blocks"),
    ],
    ids=["other names", "no config", "partial blocks"],
)
def test_fp8_that_would_load_with_wrong_values_is_refused(
    tiny, tmp_path, encode, settings, message
):
    small, _ = quantise(tiny(), tmp_path, encode, settings)
    with pytest.raises(sl.InputError, match=message):
        logits(small)


@pytest.mark.parametrize(
    ("suffix", "settings", "method"),
    [
        ("-GPTQ-Int4", {"quant_method": "gptq"}, "gptq"),
        ("-AWQ", {"quant_method": "awq"}, "awq"),
        ("-quantized.w4a16", {"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ("-bnb-8bit", {"quant_method": "bitsandbytes", "load_in_8bit": True}, "8-bit bitsandbytes"),
    ],
)
def test_other_methods_are_refused_with_the_model_to_use(
    tiny, job, tmp_path, suffix, settings, method
):
    model = shutil.copytree(tiny(), tmp_path / f"Tiny-8B{suffix}")
    edit_config(model, quantization_config=settings)
    with pytest.raises(sl.InputError, match=rf"quantised by {method},.* probably Tiny-8B\. To"):
        sl.grpo(**job | {"model": model})


def test_what_cannot_start_from_fp8_says_to_export_first(tiny, job, tmp_path):
    small, _ = quantise(tiny(), tmp_path, fp8(8), FP8_BLOCKS)
    engine = {"backend.engine": "vllm", "backend.engine_python": "python", "lora.rank": 0}
    for options in ({"backend.quantize": "4bit"}, engine):
        with pytest.raises(sl.InputError, match=r"dequantise .* stemloop export"):
            sl.grpo(**job | {"model": small} | options)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h"])
def test_4_bits_leave_the_experts_whole_and_say_so(tiny, tmp_path, family, caplog, monkeypatch):
    policy = policy_of(tiny(family), quantize="4bit", prefix_tree=False)
    assert "can't be held in 4 bits" in caplog.text
    wanted = policy.model(input_ids=IDS).logits
    wanted.square().sum().backward()
    assert all(p.grad.any() for p in policy.trained_parameters().values())
    policy.save(tmp_path / "adapter")
    out = sl.export(model=tmp_path / "adapter", out=tmp_path / "out")
    torch.testing.assert_close(logits(out), wanted, atol=1e-3, rtol=0)
    monkeypatch.setattr(hardware, "free_bytes", lambda _: 1000)
    with pytest.raises(sl.InputError, match="too little memory"):
        logits(tmp_path / "adapter")


def test_experts_that_are_stored_in_4_bits_are_refused(tiny, tmp_path):
    quantised.import_offline()
    from bitsandbytes.functional import quantize_4bit

    def nf4(name, weight):
        if not name.endswith("_proj.weight"):
            return None
        packed, state = quantize_4bit(weight, quant_type="nf4")
        return {name: packed} | {f"{name}.{k}": v for k, v in state.as_dict(True).items()}, weight

    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    small, _ = quantise(tiny("qwen3_moe"), tmp_path, nf4, settings)
    with pytest.raises(sl.InputError, match=r"experts.*use the unquantised model"):
        logits(small)
