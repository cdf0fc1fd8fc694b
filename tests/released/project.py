"""The calls that made the stored project. `make.py` runs them, and the tests repeat them.

Options name files by relative paths, because some stored hashes cover options.
"""

import json
import signal
from pathlib import Path

import pytest
import tinker
from released.mock_server import URL

import stemloop as sl

ARCHIVE = Path(__file__).with_name("project.tar.xz")
BUILT_AT = "/tmp/stemloop-0.1.0"  # every absolute path in the archive starts with this
CPU = {"backend": {"device": "cpu"}}
VARIABLES = {"STEMLOOP_REGISTRY": "registry", "STEMLOOP_JOBS": "jobs", "WANDB_MODE": "offline"}
VARIABLES |= {"RAY_AUTH_MODE": "disabled", "MLFLOW_DISABLE_TELEMETRY": "true"}
DATUM = sl.Datum([5, 60, 91, 7, 120, 33, 91], [0, 1, 1, 1, 1, 1, 1])


def reply_length(task, trace):
    return len(trace.reply.encode()) / 12


LETTER = {"env": "rewards.py:make_env", "env_args": {"letter": "z"}, "max_new_tokens": 4}
FROM_PYTHON = {"env": sl.Env(rewards=[reply_length]), "env_args": {}}
LORA, FULL = {"lora": {"rank": 2}}, {"lora": {"rank": 0}}
SFT = CPU | LORA | {"model": "base", "data": "chats.jsonl", "batch_size": 3, "lr": 0.02, "steps": 2}
GRPO = CPU | LORA | LETTER | {"model": "runs/sft", "data": "train.jsonl", "lr": 0.01, "steps": 2}
GRPO |= {"eval_data": "test.jsonl", "eval_limit": 3, "prompts_per_step": 2, "group_size": 3}
GRPO |= {"temperature": 2.0}  # so that a group's rewards differ
# A name's first word is the command. Those with holdout or overlap hold out prompts that they
# also train on, as the released version allowed.
RUNS = {
    "sft": SFT | {"steps": 14, "eval_data": "chats-test.jsonl", "eval_every": 7},
    "sft-full": SFT | FULL | {"optim": {"schedule": "cosine"}},
    "sft-holdout": SFT | {"data": "repeated-chats.jsonl", "holdout": 0.3},
    "sft-overlap": SFT | {"eval_data": "chats-overlap.jsonl"},
    "sft-interrupted": SFT | {"steps": 4},
    "sft-killed": SFT | {"steps": 5, "save_every": 2},
    "grpo": GRPO | {"algo": {"kl": 0.1}, "rewards": {"rewards.py:is_short": 0.1}},
    "grpo-full": GRPO | FULL | {"model": "runs/sft-full"} | FROM_PYTHON,
    "grpo-holdout": GRPO | {"data": "repeated.jsonl", "eval_data": None, "holdout": 0.3},
    "grpo-overlap": GRPO | {"eval_data": "train-overlap.jsonl"},
    "grpo-interrupted": GRPO | {"steps": 4},
    "grpo-async": GRPO | {"steps": 4, "max_staleness": 1},
    "grpo-teacher": GRPO | {"model": "base", "teacher": "runs/sft"},
    "grpo-agent": GRPO | {"agent": "agent.py:play", "env": None, "env_args": {}},
    "grpo-built-in": GRPO | {"env": "mcq", "env_args": {}, "data": "mcq.jsonl", "eval_data": None},
}
UNFINISHED_RUNS = ("sft-interrupted", "sft-killed", "grpo-interrupted", "grpo-async")
SHARDED_RUN = SFT | FULL | {"out": "sharded"}  # made by two FSDP ranks
TRACKED_RUN = SFT | {"out": "tracked", "track": {"to": ["tensorboard", "wandb"], "wait": 300}}

LOCAL = CPU | LETTER | {"model": "base", "data": "test.jsonl"}
HOSTED = LETTER | {"model": f"{URL}/v1", "model_name": "hosted", "data": "test.jsonl", "retries": 0}
EVALS = {
    "base": LOCAL,
    "prod": LOCAL | {"model": "shop@prod"},
    "sft": LOCAL | {"model": "runs/sft"},
    "sampled": LOCAL | {"model": "runs/grpo", "temperature": 0.7, "samples": 2, "limit": 4},
    "python": LOCAL | FROM_PYTHON | {"max_new_tokens": 2},
    "built-in": CPU | {"model": "base", "env": "triage", "limit": 3, "max_new_tokens": 4},
    "hosted": HOSTED,
    "mcq": HOSTED | {"env": "mcq", "env_args": {}, "data": "mcq.jsonl"},
    "tools": HOSTED | {"env": "rewards.py:shop", "env_args": {}},
    "judged": HOSTED | {"env": "rewards.py:judged", "env_args": {}},
}
UNFINISHED_EVALS = {
    "unfinished-local": LOCAL | {"max_episodes": 2},
    "unfinished-hosted": HOSTED | {"concurrency": 1},
}
# The endpoint failed on task t3 of the first, and the reward raised on t3 of the second.
ERRORED_EVALS = {
    "endpoint-failed": HOSTED,
    "reward-raised": HOSTED | {"env": "rewards.py:fragile", "env_args": {}},
}

LOOP = CPU | LORA | LETTER | {"model": "base", "traces": "logs/chats.jsonl"}
LOOP |= {"eval_data": "test.jsonl", "sft": {"steps": 14, "lr": 0.02}}
LOOP |= {"grpo": {"steps": 2, "prompts_per_step": 2, "group_size": 2}}
LOOPS = {
    "promoted": LOOP | {"name": "looped"},
    "rejected": LOOP | {"name": "shop", "model": None, "gate": {"min_gain": 2}},
    "interrupted": LOOP | {"name": "halted"},
}

INGEST = ("logs", "recording.jsonl")
PULL = ["ingest", "mlflow:support", "--mlflow-uri=sqlite:///mlflow.db", "--out=pulled/traces.jsonl"]
SCORE = {"env": "rewards.py:judged", "data": "test.jsonl", "out": "scored.jsonl"}
AUDIT = {"env": "rewards.py:shop", "data": "test.jsonl", "out": "audit.json"}


def train(name, **changes):
    command = getattr(sl, name.partition("-")[0])
    return command(**RUNS[name] | {"out": f"runs/{name}"} | changes)


def go_on(name):
    """Finish a run, or extend it by two steps: the second shows the optimizer's state."""
    return train(name, steps=RUNS[name]["steps"] + 2 * (name not in UNFINISHED_RUNS))


def evaluate(name, **changes):
    options = (EVALS | UNFINISHED_EVALS | ERRORED_EVALS)[name]
    return sl.evaluate(**options | {"out": f"evals/{name}"} | changes)


def loop(name):
    return sl.loop(**LOOPS[name], out=f"loops/{name}")


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def task_ids(run, phase, step):
    return sorted(row["task_id"] for row in read_rows(f"{run}/rollouts/{phase}-{step:06}.jsonl"))


def logprobs(model, datum=DATUM, temperature=1.0):
    with sl.session(model, **CPU) as session:
        return session.logprobs([datum], temperature=temperature)[0]


def session_step(session):
    """Log-probs after one more update, which depend on the optimizer's state."""
    session.forward_backward([DATUM], "cross_entropy")
    session.optim_step(lr=0.01, eps=1e-4)
    return session.logprobs([DATUM])[0]


def tinker_step(client):
    """As `session_step`, for a training client of the Tinker SDK."""
    inputs = {"target_tokens": list(DATUM.tokens[1:]), "weights": [1.0] * (len(DATUM.tokens) - 1)}
    data = [tinker.Datum(tinker.ModelInput.from_ints(list(DATUM.tokens[:-1])), inputs)]
    client.forward_backward(data, "cross_entropy").result()
    client.optim_step(tinker.AdamParams(learning_rate=0.01, eps=1e-4)).result()
    return client.forward(data, "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist()


def while_serving(work, **options):
    """Start a server, return `work(url)`, and stop the server."""
    results, handler = [], signal.getsignal(signal.SIGTERM)

    def on_ready(server):
        results.append(work(server["url"]))
        raise KeyboardInterrupt

    try:
        sl.serve(**CPU, port=0, on_ready=on_ready, **options)
    finally:
        signal.signal(signal.SIGTERM, handler)
    return results[0]


def with_tinker(work):
    """Return `work(service_client)`, against a training server."""

    def connect(url):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TINKER_BASE_URL", url)  # without it, the SDK calls its vendor
            patch.setenv("TINKER_TELEMETRY", "0")
            with tinker.ServiceClient(base_url=url, api_key="tml-unused") as service:
                return work(service)

    return while_serving(connect, model="base", name="m", train=True)
