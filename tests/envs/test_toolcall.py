import json

import pytest
from support import write_jsonl

import stemloop as sl
from stemloop.chat.messages import call_message
from stemloop.chat.tool_schemas import clean_tools
from stemloop.envs.env import make_trace
from stemloop.envs.holdout import split_holdout
from stemloop.envs.loading import read_tasks
from stemloop.envs.toolcall import ToolCall, resolve_tool_name
from stemloop.envs.triage import ASIDES, WORDINGS, Triage
from stemloop.errors import InputError
from stemloop.formats.traces import task_to_row
from stemloop.records import Task
from stemloop.rollout.metrics import best_constant
from stemloop.rollout.scorer import Scorer

TOOLS = clean_tools([{"name": "add"}, {"name": "sub"}])


def call(name="add", **arguments):
    return {"name": name, "arguments": arguments}


def reward(expected, made, text=""):
    task = Task("0", [], TOOLS, {"expected_calls": expected})
    return graded([(task, call_message(text, made))])[0].reward


def graded(replies):
    return Scorer(ToolCall()).score([(task, make_trace(task, reply)) for task, reply in replies])


@pytest.mark.parametrize(
    ("wanted", "made", "score"),
    [
        (call(x=2), call(x=2.0), 1),
        (call(x=[1, {"y": 2.5}], z=0), call(z=0, x=[1.0, {"y": 2.5}]), 1),
        (call(x=0.3), call(x=0.1 + 0.2), 1),
        (call(x=2), call(x=3), 0.5),
        (call(x=10**18), call(x=10**18 + 1), 0.5),
        (call(x="02"), call(x=2), 0.5),
        (call(x=1), call(x=True), 0.5),
        (call(x=[1, 2]), call(x=[2, 1]), 0.5),
        (call(x=2), call(x=2, y=1), 0.5),
        (call(x=2), call(), 0.5),
        (call(x=2), call("sub", x=2), 0),
    ],
)
def test_one_call(wanted, made, score):
    assert reward([wanted], [made]) == score


@pytest.mark.parametrize(
    ("arguments", "score"),
    [
        ({"city": "NYC", "box": {"w": 2}}, 1),
        ({"city": "New York", "unit": "C", "box": {"w": 2.0, "h": 1}}, 1),
        ({"city": "NYC", "unit": "F", "box": {"w": 2}}, 0.5),
        ({"city": "NYC", "box": {"h": 1}}, 0.5),
        ({"box": {"w": 2}}, 0.5),
        ({"city": "NYC", "box": {"w": 2}, "extra": 1}, 0.5),
    ],
)
def test_accepted_alternatives(arguments, score):
    accepted = {"city": ["NYC", "New York"], "unit": ["", "C"], "box": [{"w": [2], "h": ["", 1]}]}
    assert reward([{"name": "add", "accepted": accepted}], [call(**arguments)]) == score


def test_parallel_calls_match_one_to_one_in_any_order():
    wanted = [{"name": "add", "accepted": {"x": [1, 2]}}, call(x=1)]
    assert reward(wanted, [call(x=1), call(x=2)]) == 1
    assert reward(wanted, [call(x=2), call(x=2)]) == 0.5
    assert reward(wanted, [call(x=1)]) == 0
    assert reward([call(x=1)], [call(x=1), call("sub", x=1)]) == 0


def test_when_no_call_is_right():
    assert reward([], [], "No tool fits.") == 1
    assert reward([], [call()]) == reward([], []) == reward([], [], "<think>hm") == 0
    assert reward([call()], [], "No tool fits.") == 0


@pytest.mark.parametrize(
    ("name", "offered", "meant"),
    [
        ("get_time", ["clock-app-get_time"], "clock-app-get_time"),
        ("search", ["exa-mcp-server-search"], "exa-mcp-server-search"),
        ("search", ["Exa::search"], "Exa::search"),
        ("search", ["mcp__exa__search"], "mcp__exa__search"),
        ("search", ["a::search", "b::search"], None),
        ("search", ["a::search", "search"], None),
        ("time", ["get_time"], None),
        ("time", ["get-time"], None),
        ("time", ["clock-app-get_time"], None),
        ("convert", ["currency.convert"], None),
        ("other::search", ["exa::search"], None),
    ],
)
def test_only_an_unambiguous_server_prefix_may_be_left_off(name, offered, meant):
    assert resolve_tool_name(name, offered) == (meant or name)


def test_toucan_rows(tmp_path):
    def calling(x):
        function = {"name": "calc-server-add", "arguments": json.dumps({"x": x})}
        return {"role": "assistant", "content": "", "function_call": function}

    result = {"role": "function", "name": "calc-server-add", "content": "ok"}
    messages = [
        {"role": "system", "content": "<|im_system|>tool_declare<|im_middle|>[]<|im_end|>"},
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "I will."},
        *[calling(1), calling(2), result, result, calling(3), result],
        {"role": "assistant", "content": "Done."},
    ]
    tools = [{"type": "function", "function": {"name": "calc-server-add"}}]
    row = {"uuid": "u", "question": "Add.", "target_tools": "add"}
    row |= {"messages": json.dumps(messages), "available_tools": json.dumps(tools)}
    first, second = read_tasks(ToolCall(), write_jsonl(tmp_path / "t.jsonl", [row]))
    assert first.messages == [{"role": "user", "content": "Add."}] and first.tools == tools
    assert [m["role"] for m in second.messages] == ["user", "assistant", "tool", "tool"]
    replies = [
        (first, call_message("", [call(x=2), call(x=1)])),
        (second, call_message("", [call(x=3)])),
    ]
    assert [trace.scores for trace in graded(replies)] == [{"name_match": 1, "full_match": 1}] * 2


def test_a_row_with_broken_arguments_names_its_line(tmp_path):
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{"}}]}
    row = {"messages": [{"role": "user", "content": "Add."}, broken], "tools": TOOLS}
    with pytest.raises(InputError, match="line 1: the arguments of add is not valid JSON"):
        read_tasks(ToolCall(), write_jsonl(tmp_path / "t.jsonl", [row]))


def test_every_bfcl_label_earns_full_marks(public):
    for name, count in [("bfcl_train", 1501), ("bfcl_val", 403), ("bfcl_no_call", 240)]:
        tasks = read_tasks(ToolCall(), str(public / f"toolcalls/{name}.jsonl"))
        # Judged by the accepted values alone, so that the target can't just match itself.
        replies = [
            (
                t,
                call_message(
                    "No.", [call(c["name"]) | {"arguments": c.pop("arguments")} for c in calls]
                ),
            )
            for t in tasks
            for calls in [t.info["expected_calls"]]
        ]
        assert [trace.reward for trace in graded(replies)] == [1] * count


def test_chat_logs_give_a_task_per_calling_turn_and_split_by_conversation(public):
    tasks = read_tasks(ToolCall(), str(public / "toolcalls/zava_multiturn.jsonl"))
    assert len(tasks) == len({task.id for task in tasks}) == 584
    train, test = ({task.cluster for task in side} for side in split_holdout(tasks, 0.2))
    assert not train & test and len(test) == round(0.2 * len(train | test))


def test_triage_splits_share_no_wording_and_no_constant_answer_works():
    wordings = [
        w for splits in [*WORDINGS.values(), ASIDES] for own in splits.values() for w in own
    ]
    assert len(wordings) == len(set(wordings))
    tasks = Triage().generate_tasks("test", 90, 0)
    assert tasks == Triage().generate_tasks("test", 90, 0) != Triage().generate_tasks("test", 90, 1)
    floor = best_constant(Triage(), tasks)
    assert floor["pass_rate"] < 0.05 and floor["rewards"]["name_match"] == pytest.approx(1 / 3)


def test_a_call_in_the_wrong_format_is_not_a_refusal():
    assert reward([], [], 'Sure: ```{"name": "add", "arguments": {}}```') == 0


def test_chat_rows_keep_their_own_system_prompt_and_calls(tmp_path, caplog):
    opening = [
        {"role": "system", "content": "# Tools\nBe careful."},
        {"role": "user", "content": "?"},
    ]
    rows = [
        {
            "messages": [*opening, call_message("", [call(x=1)])],
            "tools": TOOLS,
            "target_tool_name": None,
        },
        {
            "messages": opening,
            "tools": TOOLS,
            "expected_calls": [{"name": "mul", "args": {"x": 2}}],
        },
        {"messages": "[cut", "available_tools": "[]"},
    ]
    tasks = read_tasks(ToolCall(), write_jsonl(tmp_path / "t.jsonl", rows))
    assert [task.messages for task in tasks] == [opening] * 2
    assert [task.info["expected_calls"] for task in tasks] == [[call(x=1)], [call("mul", x=2)]]
    assert "1 of 3 conversations" in caplog.text and "1 tasks expect a tool" in caplog.text
    invented = make_trace(tasks[1], call_message("", [call("mul", x=2)]))
    assert Scorer(ToolCall()).score([(tasks[1], invented)])[0].reward == 0


def test_calls_in_the_prompt_of_an_unlabelled_task_are_no_labels(tmp_path):
    labelled, other = map(task_to_row, sl.tasks(env="triage", count=2))
    del other["expected_calls"]
    file = write_jsonl(tmp_path / "tasks.jsonl", [labelled, other | {"unlabelled": True}])
    assert [task.id for task in read_tasks(ToolCall(), file)] == [labelled["id"]]
