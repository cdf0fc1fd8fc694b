"""Curated tasks hold stand-ins, yet tools find the real customer."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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


class Hosted(BaseHTTPRequestHandler):
    """A teacher that looks the customer up, and a judge that likes everything."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.seen.append(body)
        last = json.loads(body)["messages"][-1]
        if verdict := re.search(r"VERDICT \w+:", body):
            message = {"content": f"{verdict[0]} 10"}
        elif last["role"] == "tool":
            message = {"content": "{email} is {tier}".format(**json.loads(last["content"]))}
        else:
            arguments = json.dumps({"email": re.search(r"\S+@\S+\w", last["content"])[0]})
            call = {"name": "find_customer", "arguments": arguments}
            message = {"tool_calls": [{"id": "c", "type": "function", "function": call}]}
        choice = {"message": {"role": "assistant", **message}, "finish_reason": "stop"}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hosted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hosted) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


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


def test_a_judge_inside_a_reward_gets_no_real_values(data, hosted, tmp_path):
    judge = sl.Judge("Be right.", model="j", base_url=hosted.url, show=["email"], cache=False)

    async def judged(task, trace):
        return right_tier(task, trace) * await judge(task, trace)

    env = sl.Env(tools=[find_customer], rewards=[judged])
    summary = sl.evaluate(model=hosted.url, model_name="t", env=env, data=data, out=tmp_path / "ev")
    asked = [body for body in hosted.seen if "VERDICT" in body]
    assert summary["reward"] == 1 and len(asked) >= 2 and all("@" in body for body in asked)
    assert not any(mail in body for mail in TIERS for body in hosted.seen)


def test_a_teachers_curated_traces_still_find_the_customer(data, hosted, tmp_path):
    env = sl.Env(tools=[find_customer], rewards=[lambda task, trace: " is " in trace.reply])
    teacher = {"model": hosted.url, "model_name": "t", "env": env}
    sl.evaluate(**teacher, data=data, out=tmp_path / "teacher")
    sl.curate(tmp_path / "teacher/traces.jsonl", out=tmp_path / "taught", holdout=0)
    again = sl.evaluate(**teacher, data=tmp_path / "taught/train_tasks.jsonl", out=tmp_path / "ev")
    assert (again["n"], again["pass_rate"]) == (2, 1) and leaks(tmp_path / "taught") == []


def test_a_teachers_traces_that_were_moved_need_their_originals(data, hosted, tmp_path):
    env = sl.Env(tools=[find_customer], rewards=[lambda task, trace: " is " in trace.reply])
    teacher = {"model": hosted.url, "model_name": "t", "env": env}
    sl.evaluate(**teacher, data=data, out=tmp_path / "teacher")
    moved = (tmp_path / "teacher/traces.jsonl").rename(tmp_path / "moved.jsonl")
    with pytest.raises(sl.InputError, match=r"moved\.jsonl\.originals"):
        sl.curate(moved, out=tmp_path / "taught", holdout=0)
    shutil.copy(tmp_path / "data.originals", tmp_path / "moved.jsonl.originals")
    sl.curate(moved, out=tmp_path / "taught", holdout=0)
    again = sl.evaluate(**teacher, data=tmp_path / "taught/train_tasks.jsonl", out=tmp_path / "ev")
    assert (again["n"], again["pass_rate"]) == (2, 1)


def test_an_agent_sees_real_values_and_its_model_does_not(data, tiny, tmp_path):
    def agent(task, base_url):
        with OpenAI(base_url=base_url, api_key="none") as api:
            api.chat.completions.create(model="m", messages=task.messages)
        return float(task.info["email"] in TIERS)

    out = tmp_path / "eval"
    summary = sl.evaluate(model=tiny(), agent=agent, data=data, out=out, max_new_tokens=2)
    assert (summary["n"], summary["reward"]) == (2, 1) and leaks(out) == []
