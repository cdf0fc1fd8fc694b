"""A model that loops must not stall its grader."""

import time

import pytest
from support import write_jsonl

from stemloop.chat.tool_parsers import parse_any_format, parse_reply
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import make_trace
from stemloop.envs.loading import load_env, read_tasks

LENGTH = 200_000
XML = "<tool_call><function=track>"
ROWS = {
    "mcq": {"question": "Which?", "choices": ["one", "two"], "answer": "B"},
    "math": {"question": "How many?", "answer": "4"},
}
LOOPS = [
    ("mcq", "", "(\n"),
    ("mcq", "", '"<think>'),
    ("mcq", "", "<answer>("),
    ("mcq", "", "(A) "),
    ("math", "", "\\boxed{"),
    ("math", "", "\\boxed{1} "),
    ("math", "", "\\["),
    ("math", "", "1 "),
    ("triage", "", "\n"),
    ("triage", "", '<tool_call>"</tool_call>'),
    ("triage", "", "<tool_call></tool_call>"),
    ("triage", "", '[TOOL_CALLS]\\"'),
    ("triage", XML, "<parameter="),
    ("triage", XML, "<parameter=order>1"),
    ("triage", "", "<tool_call>f<arg_key>a</arg_key><arg_value></tool_call>"),
    ("triage", "", '<|tool_call>call:f{a:<|"|><tool_call|>'),
    ("triage", "", "<|tool_call_start|>[f(a=b'c<|tool_call_end|>"),
    ("triage", "", "<function_calls>f(a='\\</function_calls>"),
    ("triage", "", '<|channel|>commentary to=functions.f<|message|>"'),
    ("retail", "", "\n"),
    ("retail", "", "Action: refund for L1 (reason: "),
]


@pytest.mark.parametrize(("name", "start", "loop"), LOOPS)
def test_a_looping_reply_is_graded_quickly(tmp_path, name, start, loop):
    env = load_env(EnvConfig(env=name))
    if name in ROWS:
        (task,) = read_tasks(env, write_jsonl(tmp_path / "rows.jsonl", [ROWS[name]]))
    else:
        (task,) = env.generate_tasks("train", 1, 0)
    text = start + loop * (LENGTH // len(loop)) + ("</function></tool_call>" if start else "")
    before = time.process_time()
    parsed = parse_reply(text, task.tools, parse_any_format)
    trace = make_trace(task, {"role": "assistant", "content": parsed.content})
    first, *_ = [reward(task, trace) for reward in env.rewards.values()]
    assert time.process_time() - before < 2  # processor time, and ten times what it needs
    assert first["reward"] < 0.5 if name == "retail" else first == 0
