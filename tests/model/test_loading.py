import json
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import policy_of, save_tiny
from transformers import AutoModelForCausalLM

import stemloop as sl
from stemloop.model import hardware


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "copy")


def refused(job, match, **options):
    with pytest.raises(sl.InputError, match=match) as caught:
        sl.grpo(**job | options)
    assert "\n" not in str(caught.value) and not job["out"].exists()


def test_a_model_that_cannot_share_says_so_once(tiny, caplog):
    assert not policy_of(tiny("mamba")).uses_prefix_tree
    assert caplog.text.count("takes the plain pass") == 1


def test_length_dependent_positions_take_the_plain_pass(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert not policy_of(save_tiny(tmp_path, "llama", rope_parameters=rope)).uses_prefix_tree


def test_models_that_cannot_be_found(job, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    refused(job, "check the name and the network", model="nobody/nothing")
    refused(job, "neither a folder nor a hub id", model="./no/such/folder")
    refused(job, "has no config.json", model=tmp_path)


def test_pickled_weights_are_refused(job, copy):
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    refused(job, "Pickles", model=copy)


def test_missing_weights_are_not_made_up(job, copy):
    tensors = load_file(copy / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, copy / "other.safetensors")
    (copy / "other.safetensors").replace(copy / "model.safetensors")
    refused(job, "model.norm.weight", model=copy)


def test_damaged_weights(job, copy):
    (copy / "model.safetensors").write_bytes(b"cut short")
    refused(job, "can't load", model=copy)


def test_a_missing_tokenizer(job, copy):
    for file in copy.glob("tokenizer*"):
        file.unlink()
    refused(job, "tokenizer", model=copy)


def test_too_little_memory_is_found_before_loading(job, copy):
    config = json.loads((copy / "config.json").read_text())
    huge = {"hidden_size": 2**16, "intermediate_size": 2**22}
    (copy / "config.json").write_text(json.dumps(config | huge))
    refused(job, "too little memory", model=copy)


def test_an_unknown_lora_target(job):
    refused(job, "did you mean 'q_proj'", lora={"targets": ["qproj"]})


def test_an_adapter_beyond_plain_lora_must_be_merged_first(job, tiny, tmp_path):
    settings = LoraConfig(target_modules=["q_proj"], use_dora=True)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny()), settings)
    adapted.save_pretrained(tmp_path / "dora")
    refused(job, "use_dora", model=tmp_path / "dora")
    merged = sl.export(model=tmp_path / "dora", out=tmp_path / "merged")
    assert sl.grpo(**job | {"model": merged}).model.exists()


@pytest.mark.parametrize(
    ("gpus", "mps", "kind"), [(1, True, "cuda"), (0, True, "mps"), (0, False, "cpu")]
)
def test_the_device_is_chosen_by_what_is_there(monkeypatch, gpus, mps, kind):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert hardware.pick_device("auto").type == kind
    with pytest.raises(sl.InputError, match="no such device"):
        hardware.pick_device("cuda:1")


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer.json", '{"added_tokens": []}'),
        ("config.json", '{"model_type": "llama", "hidden_size": "x"}'),
    ],
)
def test_damaged_small_files(job, copy, file, content):
    (copy / file).write_text(content)
    refused(job, "can't load", model=copy)


def test_a_tokenizer_larger_than_the_model(job, tmp_path):
    refused(job, "model does not have", model=save_tiny(tmp_path / "m", "llama", vocab_size=50))


def test_an_adapter_is_refused_on_a_base_that_has_changed(job, tiny, copy, tmp_path):
    run = sl.grpo(**job | {"model": copy})
    shutil.copy(f"{tiny(seed=1)}/model.safetensors", copy)
    refused(job | {"out": tmp_path / "next"}, "has changed since", model=run.path)


def test_bitsandbytes_is_imported_without_fetching_code():
    script = (
        "import kernels, sys; asked = []; kernels.get_kernel = lambda *a, **k: asked.append(a)\n"
        "from stemloop.model.quantised import import_offline; import_offline()\n"
        "print(asked, 'bitsandbytes' in sys.modules, sys.modules['kernels'] is kernels)"
    )
    shown = subprocess.check_output([sys.executable, "-c", script], stderr=subprocess.STDOUT)
    assert shown == b"[] True True\n"


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
def test_no_layer_is_replaced_by_code_from_the_hub(tiny, tmp_path, monkeypatch, rank):
    """transformers asks for that on every device, and on a GPU it finds some."""
    asked = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *a, **k: asked.append(a))
    policy = policy_of(tiny(), rank)
    policy.save(tmp_path)
    policy.restore(tmp_path)
    assert not asked
