import pytest
import yaml
from trl.rewards import think_format_reward

import stemloop as sl
from stemloop.cli.train import conversion_text
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import make_trace
from stemloop.envs.loading import load_env
from stemloop.rollout.scorer import Scorer

TRL = """
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset_name: openlifescienceai/medmcqa
output_dir: runs/med
num_generations: 4
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
max_completion_length: 300
max_steps: 100
learning_rate: 5e-6
lr_scheduler_type: cosine
warmup_ratio: 0.07
beta: 0.04
reward_funcs: [accuracy, format, my.rewards.brevity]
reward_weights: [0.7, 0.2, 0.1]
eval_strategy: steps
eval_steps: 20
save_steps: 0.5
use_peft: true
lora_r: 8
lora_alpha: 16
lora_dropout: 0.05
lora_target_modules: [q_proj, v_proj]
use_vllm: true
vllm_mode: colocate
report_to: [wandb]
push_to_hub: true
"""


def convert(tmp_path, text):
    (tmp_path / "trl.yaml").write_text(text)
    return sl.convert(tmp_path / "trl.yaml")


def test_a_whole_config(tmp_path):
    result = convert(tmp_path, TRL)
    assert result["config"] == {
        "model": "Qwen/Qwen2.5-7B-Instruct",
        "env": "mcq",
        "data": "hf:openlifescienceai/medmcqa,split=train",
        "out": "runs/med",
        "rewards": {"accuracy": 0.7, "format": 0.2, "my/rewards.py:brevity": 0.1},
        "group_size": 4,
        "prompts_per_step": 4,
        "max_new_tokens": 300,
        "steps": 100,
        "lr": 5e-6,
        "eval_every": 20,
        "save_every": 50,
        "optim": {"schedule": "cosine", "warmup_steps": 7},
        "algo": {"kl": 0.04, "clip_low": 0.2, "clip_high": 0.2, "scale": "group"},
        "lora": {"rank": 8, "alpha": 16, "targets": ["q_proj", "v_proj"]},
    }
    dropped = {"lora_dropout", "use_vllm", "vllm_mode", "report_to", "push_to_hub"}
    assert result["dropped"].keys() == dropped
    text = conversion_text(result)
    assert yaml.safe_load(text) == result["config"] and all(key in text for key in dropped)


def test_trls_defaults_are_carried_over(tmp_path):
    config = convert(tmp_path, "max_steps: 9\nloss_type: cispo\nepsilon_high: 5")["config"]
    assert (config["lr"], config["lora"], config["optim"]["schedule"]) == (
        1e-6,
        {"rank": 0},
        "linear",
    )
    assert (config["algo"]["objective"], config["algo"]["clip_high"]) == ("cispo", 4)


def test_the_result_trains(tmp_path, job):
    text = "max_steps: 2\nnum_generations: 4\nmax_completion_length: 4\nlora_r: 2\nbeta: 0.1"
    (tmp_path / "ours.yaml").write_text(conversion_text(convert(tmp_path, text)))
    given = {key: job[key] for key in ("model", "env", "data", "out")}
    assert [row["n"] for row in sl.grpo(config=tmp_path / "ours.yaml", **given).metrics] == [8, 8]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hello: 1", "none of the keys"),
        ("learning_rate: 0.1\npacking: true", "line 2: packing belongs to SFT"),
        ("epsilon: 0.1\nmax_steps: lots", "line 2: max_steps should be a number"),
        ("beta: 0\nnum_generations: 1", "line 2: group_size"),
        ("beta: 0\nloss_type: sapo", "line 2: loss_type sapo does not convert"),
        ("reward_funcs: [accuracy, accuracy]", "line 1: reward_funcs has two"),
        ("reward_funcs: [a]\nreward_weights: [1, 2]", "line 2: reward_weights has 2 entries"),
    ],
)
def test_a_bad_config(tmp_path, text, message):
    with pytest.raises(sl.InputError, match=message):
        convert(tmp_path, text)


def test_steps_count_batches_and_a_constant_schedule_has_no_warm_up(tmp_path):
    text = (
        "max_steps: 100\nnum_iterations: 4\nsave_steps: 20\nwarmup_ratio: 0.2\nlr_scheduler_type: "
    )
    config = convert(tmp_path, text + "constant_with_warmup")["config"]
    assert (config["steps"], config["save_every"], config["optim"]["warmup_steps"]) == (25, 5, 5)
    assert convert(tmp_path, text + "constant")["config"]["optim"]["warmup_steps"] == 0


def test_a_quoted_false_is_false_and_a_table_is_a_file(tmp_path):
    config = convert(tmp_path, 'epsilon: 0.1\nuse_peft: "false"\ndataset_name: data/a.tsv')[
        "config"
    ]
    assert (config["lora"], config["data"]) == ({"rank": 0}, "data/a.tsv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("beta: 0.1\nmax_length: 1024\nmax_completion_length: 256", "may be for DPO, KTO, ORPO"),
        ("loss_type: sigmoid", "line 3: the loss sigmoid belongs to DPO"),
        ("loss_type: [ipo, sft]", "the loss ipo belongs to DPO"),
        ("desirable_weight: 1.0", "belongs to KTO"),
        ("center_rewards_coefficient: 0.01", "belongs to reward modelling"),
        ("num_ppo_epochs: 4", "belongs to PPO"),
        ("reward_model_path: a/b\nreward_weights: [1]", "belongs to PPO or online DPO"),
        ("num_generations: 4\nnormalize_advantages: true", "belongs to RLOO"),
        ("num_generations: 4\nteacher_model_name_or_path: a/b", "belongs to distillation"),
    ],
)
def test_another_trainers_config_is_refused(tmp_path, text, message):
    with pytest.raises(sl.InputError, match=message):
        convert(tmp_path, f"model_name_or_path: a/b\nlearning_rate: 5.0e-7\n{text}")


def converted_env(tmp_path, text):
    config = convert(tmp_path, text)["config"]
    return load_env(EnvConfig(env=config.get("env", "math"), rewards=config["rewards"]))


def rewards(env, replies):
    task = sl.Task("0", [{"role": "user", "content": "2 + 2?"}], info={"gold": "4"})
    pairs = [(task, make_trace(task, {"role": "assistant", "content": r})) for r in replies]
    return [trace.reward for trace in Scorer(env).score(pairs)]


@pytest.mark.parametrize("name", ["org/math-problems", "org/puzzles"])
def test_open_r1s_format_still_pays_for_tags_and_not_for_a_box(tmp_path, name):
    env = converted_env(tmp_path, f"dataset_name: {name}\nreward_funcs: [accuracy, format]")
    tagged = "<think>\nHm.\n</think>\n<answer>\n%d\n</answer>"
    assert rewards(env, [tagged % 4, tagged % 5, "\\boxed{4}", "\\boxed{5}"]) == [2, 1, 1, 0]


def test_trls_think_format_gives_what_trl_gives(tmp_path):
    env = converted_env(tmp_path, "dataset_name: gsm8k\nreward_funcs: [think_format_reward]")
    replies = ["<think>a</think>b", "<think>a", " <think></think>", "<think><think></think>", "4"]
    assert rewards(env, replies) == think_format_reward([[{"content": r}] for r in replies])


@pytest.mark.parametrize(
    "line", ["reward_funcs: [org/rm]", "reward_model_name_or_path: rm", "reward_funcs: [tag_count]"]
)
def test_a_reward_that_does_not_convert_stops_the_run(tmp_path, line):
    with pytest.raises(sl.InputError, match="unknown reward"):
        converted_env(tmp_path, f"dataset_name: gsm8k\n{line}")
