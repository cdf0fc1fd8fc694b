import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import support
import torch
from huggingface_hub import constants
from support import ROOT
from tiny_models import FUSED, PLAIN, SHARING, UNFUSED, tiny_config
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
from stemloop.formats.yaml_config import parse_assignment
from stemloop.launchers.config import LaunchConfig
from stemloop.launchers.plan.devices import local_cpu
from stemloop.launchers.plan.memory import Batch, Memory
from stemloop.launchers.plan.plan import check_layout
from stemloop.launchers.plan.read_shape import find_config_folder, read_shape
from stemloop.learner import memory as learner_memory
from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import CrossEntropy
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.fused_layer import projections_of
from stemloop.sampler import kv_cache

KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
PUBLISHED = {
    "Qwen/Qwen3-4B": ("qwen3", (2560, 9728, 36, 32, 8), {"tie_word_embeddings": True}),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", (3584, 18944, 28, 28, 4), {"vocab_size": 152064}),
    "Qwen/Qwen3-14B": ("qwen3", (5120, 17408, 40, 40, 8), {}),
    "Qwen/Qwen3-32B": ("qwen3", (5120, 25600, 64, 64, 8), {}),
}
SMALL, MEDIUM, LARGE, HUGE = PUBLISHED
VLLM = {"engine": "vllm", "engine_python": "python"}
RAY = VLLM | {"kind": "ray"}


def write_config(folder, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A hub cache that holds these models' config.json, and nothing else of them."""
    for name, (family, sizes, rest) in PUBLISHED.items():
        repo, commit = tmp_path / "hub" / f"models--{name.replace('/', '--')}", "0" * 40
        config = {"model_type": family, "vocab_size": 151936, "max_position_embeddings": 32768}
        config |= dict(zip(KEYS.split(), sizes, strict=True)) | rest
        write_config(repo / "snapshots" / commit, **config)
        (repo / "refs").mkdir()
        (repo / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def counted(folder):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).num_parameters()


def roles(result):
    return {role["role"]: role for role in result["stages"][0]["roles"]}


@pytest.mark.parametrize("family", FUSED)
@pytest.mark.parametrize("sparse", [False, True], ids=["saved", "defaults left out"])
def test_parameters_are_counted_exactly(family, sparse, tmp_path):
    if sparse:
        own = SHARING[family]
        write_config(tmp_path, model_type=family, **own)
    else:
        biased = {"attention_bias": True, "mlp_bias": True} if family == "llama" else {}
        AutoConfig.for_model(family, **SHARING[family] | biased).save_pretrained(tmp_path)
    result = sl.plan(model=tmp_path)
    assert result["stages"][0]["parameters"] == counted(tmp_path)
    assert not any("rough" in note for note in result["notes"])


def test_a_published_shape_is_counted_exactly():
    assert sl.plan(model=SMALL)["stages"][0]["parameters"] == counted(
        find_config_folder(SMALL, None)
    )


def estimate(model, rank, batch, **backend):
    shape = read_shape(Path(model), "")
    return Memory(shape, BackendConfig(**backend), LoraConfig(rank=rank), batch, local_cpu(1e9))


@pytest.mark.parametrize("family", [*UNFUSED, *PLAIN, "gemma3"])
def test_every_family_is_planned_as_it_loads(family, tiny):
    policy = support.policy_of(tiny(family), dtype="bfloat16")
    memory = estimate(tiny(family), 4, Batch(8, 1, 8), dtype="bfloat16")
    trained = sum(p.numel() for p in policy.trained_parameters().values())
    assert memory.trained_params == trained
    assert memory.shape.parameters == policy.hf_model.num_parameters() - trained
    assert (memory.kv_bytes, memory.state_bytes) == (policy.kv_bytes, policy.state_bytes)
    assert (memory.uses_tree, memory.is_fused) == (policy.uses_prefix_tree, policy.is_fused)
    packed = sum(own.weight().nbytes for own in projections_of(policy.decoder))
    on_x86 = replace(memory, device=replace(memory.device, onednn=True))
    assert on_x86.sampling(1e9, 1)["packed"] == packed
    if family not in FUSED:  # whose formulas leave out the tower
        assert memory.shape.widths * 2 == policy.activation_bytes


def test_llama_layers_in_another_wrapper_are_planned_as_fused(tmp_path):
    text = FUSED["mistral"] | {"num_hidden_layers": 10}
    tiny_config("mistral3", text_config=text).save_pretrained(tmp_path / "whole")
    tiny_config("mistral", **text).save_pretrained(tmp_path / "text")
    traced, formulas = (read_shape(tmp_path / name, "") for name in ("whole", "text"))
    lora = LoraConfig(rank=4)
    assert traced.is_fusable and traced.adapter_params(lora) == formulas.adapter_params(lora)
    assert [*traced.saved(lora, 2, 2)] == pytest.approx([*formulas.saved(lora, 2, 2)], rel=0.05)


def test_the_plain_pass_is_planned_roughly_and_says_so(tiny):
    notes = sl.plan(model=tiny("gptj"))["notes"]
    assert any("takes the plain pass, for which the estimate is rough" in note for note in notes)


def test_a_published_quantisation_is_planned_as_it_loads(tmp_path):
    def plan(stored, **options):
        tiny_config("qwen3", vocab_size=2**16, **stored).save_pretrained(tmp_path)
        return sl.plan(model=tmp_path, command="serve", **options)["stages"]

    def method(name, **rest):
        return {"quantization_config": {"quant_method": name, **rest}}

    assert plan(method("fp8")) == plan(method("mxfp4")) == plan({})
    with pytest.raises(sl.InputError, match="stored in fp8"):
        plan(method("fp8"), backend={"quantize": "4bit"})
    with pytest.raises(sl.InputError, match="quantised by awq"):
        plan(method("awq"))
    tiny_config("qwen3", **method("bitsandbytes", load_in_4bit=True)).save_pretrained(tmp_path)
    memory = estimate(tmp_path, 4, Batch(8, 1, 8))
    assert memory.nf4_params == memory.shape.linear_params
    with pytest.raises(sl.InputError, match="4-bit weights"):
        sl.plan(model=tmp_path, lora={"rank": 0})


def test_with_an_engine_the_experts_are_not_trained(tiny):
    options = {"model": tiny("qwen3_moe"), "backend": VLLM}
    linear = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    (stage,), shape = sl.plan(**options)["stages"], read_shape(Path(tiny("qwen3_moe")), "")
    assert stage["trained"] == shape.adapter_params(LoraConfig(targets=linear))
    with pytest.raises(sl.InputError, match="leave experts out"):
        sl.plan(**options, lora={"targets": ["experts"]})


def test_an_engine_keeps_only_the_window_of_a_layer_that_has_one(tiny):
    memory = estimate(
        tiny("gemma4"), 4, Batch(100, 1, 100), engine="sglang", engine_python="python"
    )
    cache = memory.engine_minimum() / memory.itemsize - memory.shape.parameters
    assert cache == 2 * 2 * (5 * 8 + 100 * 16)  # the last two layers share these


@pytest.mark.parametrize(
    ("family", "rank", "dtype"),
    [
        ("llama", 4, "float32"),
        ("qwen3", 4, "bfloat16"),
        ("qwen3", 0, "float32"),
        ("qwen2", 0, "bfloat16"),
        ("gemma2", 4, "float32"),
        ("qwen3_moe", 4, "bfloat16"),
        ("qwen3_next", 4, "bfloat16"),
    ],
)
def test_activations_are_what_autograd_keeps(family, rank, dtype, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 16, "num_hidden_layers": 6}
    if family in UNFUSED:
        sizes = {}
    elif "layer_types" in SHARING[family]:
        sizes["layer_types"] = ["full_attention"] * 6
    model = support.save_tiny(tmp_path / "model", family, **sizes)
    policy, kept = support.policy_of(model, rank, dtype=dtype), {}
    weights = {p.untyped_storage().data_ptr() for p in policy.model.parameters()}

    def note(tensor):
        if torch._C._current_graph_task_id() < 0:  # what a backward pass recomputes is soon freed
            kept[tensor.untyped_storage().data_ptr()] = tensor  # held, so no address is used twice
        return tensor.detach()

    datum = sl.Datum([2 + i % 250 for i in range(513)], [0.0] * 512 + [1.0])
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        LocalLearner(policy).forward_backward([datum], CrossEntropy(), 1.0)
    measured = sum(t.untyped_storage().nbytes() for at, t in kept.items() if at not in weights)
    memory = estimate(model, rank, Batch(512, 1, 512), dtype=dtype)
    parts = memory.forward_backward(1e9)
    assert parts["activations"] + parts["gathered"] == pytest.approx(measured, rel=0.08)
    assert memory.trained_params == sum(p.numel() for p in policy.trained_parameters().values())


@pytest.mark.parametrize("free", [2e6, 9e6, 1e9])
@pytest.mark.parametrize(
    ("rank", "backend"),
    [(4, {}), (0, {}), (4, {"prefix_tree": False}), (4, {"gradient_checkpointing": False})],
)
def test_plan_chooses_the_budget_and_checkpointing_that_the_learner_does(
    tiny, monkeypatch, free, rank, backend
):
    policy = support.policy_of(tiny(), rank, **backend)
    monkeypatch.setattr(learner_memory, "free_bytes", lambda _: free)
    memory = estimate(tiny(), rank, Batch(1000, 4, 4000), **backend)
    planned = memory.learner_plan(free - memory.device_state(False)["gradients"])
    chosen = learner_memory.plan_memory(policy, 1000)
    assert planned.token_budget == chosen.token_budget
    assert planned.max_kept == pytest.approx(chosen.max_kept)


@pytest.mark.parametrize("cache_tokens", [None, 500, 10**6])
def test_the_cache_is_planned_at_the_samplers_limit(tiny, monkeypatch, cache_tokens):
    policy = support.policy_of(tiny(), cache_tokens=cache_tokens)
    free = 2**14 * policy.kv_bytes
    monkeypatch.setattr(kv_cache, "free_bytes", lambda _: free)
    memory = estimate(tiny(), 4, Batch(100, 10**4, 10**6), cache_tokens=cache_tokens)
    cache = memory.sampling(free + memory.sampling(free, 1)["packed"], 1)["cache"]
    assert cache == kv_cache.max_cache_tokens(policy) * policy.kv_bytes


@pytest.mark.parametrize("states", [20, 10**5])
def test_recurrent_states_are_planned_at_the_samplers_limit(tiny, monkeypatch, states):
    policy = support.policy_of(tiny("qwen3_next"))
    free = states * policy.state_bytes
    monkeypatch.setattr(kv_cache, "free_bytes", lambda _: free)
    planned = estimate(tiny("qwen3_next"), 4, Batch(100, 10**4, 10**6)).sampling(free, 1)
    assert planned["states"] == kv_cache.KVCache(policy).states.limit * policy.state_bytes


@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
def test_a_cpu_is_planned_in_the_dtype_that_it_computes_in(stored, tmp_path):
    model = support.save_tiny(tmp_path, "llama", dtype=stored)
    assert read_shape(tmp_path, "").stored_in_bfloat16 == (stored == "bfloat16")
    assert estimate(model, 4, Batch(8, 1, 8)).itemsize == support.policy_of(model).dtype.itemsize


@pytest.mark.parametrize("command", ["sft", "grpo", "serve"])
def test_a_job_adapts_to_a_smaller_card(command):
    large, small = (sl.plan(model=SMALL, command=command, gpu=gpu) for gpu in (80, 24))
    assert large["fits"] and large["stages"][0]["roles"][0]["gigabytes"] > 24
    assert small["fits"]


def test_only_a_single_synchronous_rank_releases_a_large_cache_for_the_update():
    def parts(**options):
        return roles(sl.plan(model=SMALL, prompts_per_step=64, **options))["learner"]["parts"]

    alone = parts()
    assert "activations" not in alone or alone["cache"] <= 5
    for both in (parts(gpus=2), parts(max_staleness=1)):
        assert both["activations"] > 1 and both["cache"] > 30


def test_shards_shrink_with_ranks_but_four_bit_layers_and_the_sampler_do_not():
    def parts(gpus, **options):
        return roles(sl.plan(model=MEDIUM, gpus=gpus, **options))["learner"]["parts"]

    full, size = parts(8, lora={"rank": 0}), counted(find_config_folder(MEDIUM, None)) / 1e9
    state = full["weights"] + full["gradients"] + full["optimizer"]
    assert state == pytest.approx(16 * size / 8, abs=0.01)
    assert full["sampler"] == pytest.approx(2 * size, abs=0.01)
    assert parts(1)["sampler"] < 0.2 and parts(2)["sampler"] > 2 * size  # one rank shares its base
    assert parts(8, backend={"quantize": "4bit"})["weights"] > 0.45 * size
    assert "optimizer" not in parts(8, backend={"cpu_offload": True})
    assert parts(1, teacher=LARGE)["teacher"] == pytest.approx(29.5, abs=0.1)


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/scale/*.yaml")), ids=lambda p: p.name)
def test_the_examples_fit_and_use_every_gpu(file):
    result = sl.plan(config=file)
    assert result["fits"] and result["notes"] == []
    (role, *_), page = result["stages"][0]["roles"], (ROOT / "docs/gpus.md").read_text("utf-8")
    assert re.search(rf"{file.name}.*\| {role['gigabytes']:.0f} GB", page), "the docs are stale"


@pytest.mark.parametrize(
    ("options", "cause", "fix"),
    [
        (
            {"backend": RAY | {"samplers": 8}},
            "no GPU is left for the learner",
            "backend.samplers=7",
        ),
        ({"backend": VLLM, "gpus": 1}, "no GPU is left", "backend.colocate=true"),
        ({"backend": RAY | {"workers": 8, "samplers": 2}}, "make 10", "backend.workers=6"),
        ({"backend": {"kind": "ray", "workers": 9, "colocate": True}}, "each", "backend.workers=8"),
        ({"backend": {"workers": 9}}, "the job starts 8", "leave backend.workers out"),
        ({"backend": RAY | {"tensor_parallel": 3}}, "28 attention heads", "one of 1, 2, 4"),
        ({"backend": RAY | {"tensor_parallel": 7}}, "4 key-value heads", "one of 1, 2, 4"),
        ({"backend": RAY | {"tensor_parallel": 4}, "gpus": 2, "nodes": 4}, "one machine", "gpus=4"),
        (
            {"backend": RAY | {"tensor_parallel": 4, "samplers": 3}, "gpus": 7, "nodes": 2},
            "have room for 2",
            "backend.samplers=2",
        ),
        ({"backend": {"kind": "ray", "tensor_parallel": 2}}, "built-in", "tensor_parallel=1"),
        ({"backend": VLLM, "nodes": 2}, "only by Ray", "backend.kind=ray"),
        ({"backend": RAY | {"colocate": True, "samplers": 2}}, "it has 1", "backend.samplers=1"),
        ({"backend": VLLM | {"colocate": True}, "max_staleness": 1}, "sleeps", "max_staleness=0"),
        ({"backend": {"quantize": "4bit"}, "lora": {"rank": 0}}, "4-bit", "lora.rank above 0"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_fix(options, cause, fix):
    options = {"model": MEDIUM, "gpus": 8, "nodes": 1} | options
    with pytest.raises(sl.InputError, match=f"{cause}.*{fix}") as planned:
        sl.plan(**options)
    job = LaunchConfig(nodes=options.pop("nodes"), gpus=options.pop("gpus"))
    with pytest.raises(sl.InputError, match=re.escape(str(planned.value))):
        check_layout(options, job)
    if re.fullmatch(r"backend\.\w+=\w+", fix):
        assert sl.plan(**options, gpus=job.gpus, nodes=job.nodes, **dict([parse_assignment(fix)]))


def test_sft_and_attached_servers_need_no_gpus_for_sampling():
    attached = {"engine": "vllm", "engine_urls": ["http://127.0.0.1:1"]}
    for options in ({"command": "sft", "backend": VLLM}, {"backend": attached}):
        found = roles(sl.plan(model=MEDIUM, nodes=2, gpus=4, **options))
        assert list(found) == ["learner"] and found["learner"]["count"] == 8


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (
            {"model": LARGE, "backend.gradient_checkpointing": False, "max_episode_tokens": 16384},
            "set backend.gradient_checkpointing=null",
        ),
        ({"model": HUGE, "command": "sft", "gpu": "l40s"}, "cpu_offload=true"),
        ({"model": LARGE, "gpu": 30, "max_episode_tokens": 1024}, "quantize=4bit"),
        ({"model": MEDIUM, "backend": VLLM | {"colocate": True}}, "engine_memory=0."),
        ({"model": HUGE, "gpu": 48, "backend": RAY | {"workers": 8}}, "tensor_parallel=2"),
        ({"model": MEDIUM, "command": "serve", "gpu": 20, "max_context": 2048}, "cache_tokens"),
    ],
)
def test_what_does_not_fit_gets_a_fix_that_does(options, wanted):
    result = sl.plan(**options)
    fix = result["stages"][0]["fix"].partition(";")[0]
    assert not result["fits"] and wanted in fix
    assert sl.plan(**options | dict(map(parse_assignment, fix.split()[1:])))["fits"]


def test_more_gpus_are_offered_only_when_they_are_enough():
    options = {"model": LARGE, "command": "sft", "lora": {"rank": 0}}
    ranks = int(re.search(r"learner (\d+) GPUs", sl.plan(**options)["stages"][0]["fix"])[1])
    assert sl.plan(**options, gpus=ranks)["fits"]
    assert not sl.plan(**options, gpus=ranks // 2)["fits"]
    assert "smaller model" in sl.plan(model=HUGE, gpu=4)["stages"][0]["fix"]


@pytest.mark.parametrize(
    ("gpu", "device", "limit"),
    [
        (4090, "4090", 24),
        ("3090", "3090", 24),
        ("5090", "5090", 32),
        ("RTX 4090", "4090", 24),
        ("NVIDIA GeForce RTX 3080 Ti", "3080ti", 12),
        ("rtx4090 48GB", "4090-48", 48),
        ("A100 80GB", "a100", 80),
        ("a100-40", "a100-40", 40),
        ("NVIDIA A100-SXM4-40GB", "a100-40", 40),
        ("NVIDIA H100 80GB HBM3", "h100", 80),
        ("H100 NVL", "h100nvl", 94),
        ("A10G", "a10g", 24),
        ("NVIDIA A10G 24GB", "a10g", 24),
        ("RTX A6000", "a6000", 48),
        ("Tesla V100-SXM2-32GB", "v100-32", 32),
        ("Arc B580 12 GiB", "gpu", 12),
        ("24GB", "gpu", 24),
        (7.5, "gpu", 7.5),
    ],
)
def test_a_card_is_read_by_its_name_or_its_size(gpu, device, limit):
    (stage,) = sl.plan(model=SMALL, gpu=gpu)["stages"]
    assert (stage["device"], stage["roles"][0]["limit"]) == (device, limit)


@pytest.mark.parametrize(
    "gpu", [4060, "RTX 6000", "4090GB", "24576", "4090 laptop", "GTX 480", "P40", "-24", 0, ""]
)
def test_an_unknown_card_is_never_taken_for_a_size(gpu):
    with pytest.raises(sl.InputError, match="its gigabytes"):
        sl.plan(model=SMALL, gpu=gpu)


def test_a_card_without_bfloat16_is_planned_in_float32():
    t4, l4 = (sl.plan(model=SMALL, gpu=gpu)["stages"][0] for gpu in ("Tesla T4", "l4"))
    assert t4["roles"][0]["parts"]["weights"] > 1.9 * l4["roles"][0]["parts"]["weights"]


def test_a_loop_is_planned_stage_by_stage():
    loop = {"config": ROOT / "examples/loop/loop.yaml", "command": "loop", "model": SMALL}
    sft, grpo = sl.plan(**loop, grpo={"lora": {"rank": 0}})["stages"]
    assert (sft["stage"], grpo["stage"]) == ("sft", "grpo")
    assert sft["trained"] < grpo["trained"] == grpo["parameters"]
    assert len(sl.plan(**loop, grpo=False)["stages"]) == 1


def test_an_adapter_is_planned_as_its_base_in_a_folder_or_the_registry(tiny, tmp_path):
    support.policy_of(tiny()).save(tmp_path / "adapter")
    sl.promote(model=tmp_path / "adapter", name="a", force=True, registry=tmp_path / "registry")
    values = {"registry": str(tmp_path / "registry"), "backend": RAY | {"tensor_parallel": 3}}
    for model in (str(tmp_path / "adapter"), "a@prod"):
        with pytest.raises(sl.InputError, match="4 attention heads"):
            check_layout(values | {"model": model}, LaunchConfig(gpus=8))


def test_launch_gets_notes_and_never_asks_the_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("asked"))
    values = {"model": "some/other", "backend": RAY | {"tensor_parallel": 3}}
    unread, idle = check_layout(values, LaunchConfig(gpus=8))
    assert "not on this machine" in unread and "4 of the job's 8 GPUs idle" in idle
    assert "may not fit GPUs of 80 GB: set" in check_layout({"model": HUGE}, LaunchConfig())[-1]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("job: {nodes: 0}", [], "line 2: job.nodes"),
        ("job: 3", [], "job is a section"),
        ("epochs: 2", [], "set job.command"),
        ("lora: {targets: [qproj]}", [], "did you mean 'q_proj'"),
        ("", ["--gpu", "h1000"], "did you mean 'h100'"),
        ("", ["--gpu", "nan"], "or its gigabytes"),
        ("", ["--model", "some/other"], "not in the cache"),
    ],
)
def test_bad_input_is_one_line(text, flags, message, tmp_path):
    (tmp_path / "job.yaml").write_text(f"model: {SMALL}\n{text}")
    result = CliRunner().invoke(app, ["plan", "--config", str(tmp_path / "job.yaml"), *flags])
    assert result.exit_code == 2 and message in result.stderr and result.stderr.count("\n") == 1


def test_the_command_exits_with_3_when_it_does_not_fit():
    command = ["plan", "--config", str(ROOT / "examples/scale/sft-32b-lora.yaml")]
    shown = CliRunner().invoke(app, command)
    assert shown.exit_code == 0 and "8 x learner" in shown.stdout and "optimizer" in shown.stdout
    small = CliRunner().invoke(app, [*command, "--gpu", "24", "--set", "lora.rank=8", "--json"])
    assert small.exit_code == 3 and json.loads(small.stdout)["stages"][0]["fix"]


def test_plan_does_not_import_torch(hub):
    code = f"import stemloop, sys; stemloop.plan(model={SMALL!r}); sys.exit('torch' in sys.modules)"
    variables = {"HF_HUB_CACHE": str(hub), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", code], check=True, env=variables)


def test_launch_checks_the_heads_of_a_model_that_it_would_have_to_build(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "stemloop.launchers.plan.meta_shape", None)
    values = {"model": tiny("qwen3_5")}
    (note,) = check_layout(values, LaunchConfig())
    assert "`stemloop plan`" in note and "its memory was not checked" in note
    with pytest.raises(sl.InputError, match="4 attention heads and 2 key-value heads"):
        check_layout(values | {"backend": RAY | {"tensor_parallel": 3}}, LaunchConfig(gpus=8))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "next_year"}, "can't load"),
        ({"model_type": "t5"}, "not a causal one"),
        ({"model_type": "olmo3", "hidden_size": "wide"}, "can't load"),
        ({"model_type": "llama", "num_hidden_layers": 2}, "no usable hidden_size"),
    ],
)
def test_a_config_that_cannot_be_built_is_refused(config, message, tmp_path):
    with pytest.raises(sl.InputError, match=message):
        sl.plan(model=write_config(tmp_path, **config))


@pytest.mark.slow
def test_the_estimate_is_within_a_third_of_a_real_runs_peak(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 12, "head_dim": 64}
    model = support.save_tiny(tmp_path / "model", "llama", **sizes)
    options = ["--model", model, "--settings", "LoRA", "--json", tmp_path / "out.json"]
    support.run_benchmark("training.memory", *options)
    (row,) = json.loads((tmp_path / "out.json").read_text()).values()
    assert row["estimate"] == pytest.approx(row["measured"], rel=1 / 3)
