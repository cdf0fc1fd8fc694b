"""Curated tasks hold stand-ins, yet tools find the real customer."""

import json

import pytest
from openai import OpenAI
from support import write_jsonl

import stemloop as sl
from stemloop.envs.loading import read_tasks

TIERS = {"ann.lee@acme.com": "gold", "bo7@mail.test": "silver"}


def find_customer(email: str) -> dict:
    """Look a customer up."""
    return {"email": email, "tier": TIERS[email]}


def right_tier(task, trace):
    return float(trace.reply == f"{task.info['email']} is {TIERS[task.info['email']]}")


ENV = sl.Env(tools=[find_customer], rewards=[right_tier])


@pytest.fixture
def data(tmp_path):
    rows = [{"prompt": f"I am {mail}. My tier?", "email": mail} for mail in TIERS]
    sl.curate(write_jsonl(tmp_path / "log.jsonl", rows), out=tmp_path / "data", holdout=0)
    return tmp_path / "data/train_tasks.jsonl"


def leaks(folder):
    text = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    return [mail for mail in TIERS if mail.encode() in text]


def test_tools_and_rewards_see_real_values_and_the_model_does_not(data, tmp_path):
    replies = []
    for task, tier in zip(read_tasks(ENV, str(data)), TIERS.values(), strict=True):
        mail = task.info["email"]
        call = {"name": "find_customer", "arguments": json.dumps({"email": mail})}
        said = [
            {"role": "assistant", "tool_calls": [{"id": "c", "function": call}]},
            {"role": "assistant", "content": f"{mail} is {tier}"},
        ]
        replies.append({"task_id": task.id, "messages": task.messages + said})
    (out := tmp_path / "scored").mkdir()
    file = write_jsonl(tmp_path / "replies.jsonl", replies)
    summary = sl.score(file, env=ENV, data=data, out=out / "traces.jsonl")
    assert (summary["n"], summary["pass_rate"]) == (2, 1)
    assert "silver" in (out / "traces.jsonl").read_text() and leaks(out) == leaks(data.parent) == []


def test_an_agent_sees_real_values_and_its_model_does_not(data, tiny, tmp_path):
    def agent(task, base_url):
        with OpenAI(base_url=base_url, api_key="none") as api:
            api.chat.completions.create(model="m", messages=task.messages)
        return float(task.info["email"] in TIERS)

    out = tmp_path / "eval"
    summary = sl.evaluate(model=tiny(), agent=agent, data=data, out=out, max_new_tokens=2)
    assert (summary["n"], summary["reward"]) == (2, 1) and leaks(out) == []
