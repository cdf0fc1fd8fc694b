"""Feedback belongs to one reply, from the source's row to what SFT learns."""

import random

import pytest
from support import read_jsonl, write_jsonl

import stemloop as sl
from stemloop.data.ingest import build_rows
from stemloop.formats.scores import parse_number
from stemloop.formats.sft_data import read_sft_data

CALL = {"id": "c", "type": "function", "function": {"name": "find", "arguments": "{}"}}


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def call(name, messages, **fields):
    response = {"id": name, "object": "chat.completion", "choices": [{"message": messages[-1]}]}
    return {"request": {"model": "m", "messages": messages[:-1]}, "response": response, **fields}


def learned(path, **options):
    tasks = read_sft_data(str(path), False, **options)[0]
    taught = (task.messages[i] for task in tasks for i in task.info["trained"])
    return sorted(message["content"] or "a call" for message in taught)


@pytest.fixture
def rows(tmp_path):
    return lambda *given, name="rows": write_jsonl(tmp_path / f"{name}.jsonl", given)


@pytest.fixture
def ingest(tmp_path):
    return lambda *files, **options: sl.ingest(*files, out=tmp_path / "traces.jsonl", **options)


@pytest.mark.parametrize(
    "said",
    [
        {"feedback": 0},
        {"Rating": "1/5"},
        {"rating": "Not helpful"},
        {"rating": "2 stars"},
        {"thumbs": "\N{THUMBS DOWN SIGN}\N{EMOJI MODIFIER FITZPATRICK TYPE-4}"},
        {"feedback": {"thumbs_down": True}},
        {"user_feedback": {"type": "negative", "text": "slow"}},
        {"disliked": True},
        {"downvoted": 1},
        {"correctness": 0},
        {"scores": {"correctness": 0.2}},
        {"reward": 0},
        {"passed": "false"},
        {"label": False},
        {"kto_tag": False},
        {"do_not_train": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("logged", [False, True])
def test_a_bad_reply_is_never_learned(rows, ingest, tmp_path, said, logged):
    good, bad = chat("Open?", "At nine."), chat("Parcel?", "Go away.")
    given = [call("a", good), call("b", bad)] if logged else [{"messages": good}, {"messages": bad}]
    file = rows(given[0], given[1] | said)
    assert learned(file) == learned(ingest(file)["out"]) == ["At nine."]
    for n, source in enumerate([file, tmp_path / "traces.jsonl"]):
        sl.curate(source, out=tmp_path / f"set{n}", holdout=0)
        assert learned(tmp_path / f"set{n}" / "train.jsonl") == ["At nine."]


@pytest.mark.parametrize(
    "said",
    [
        {"label": 0},
        {"correct": 0},
        {"thumbs_down": False},
        {"disliked": False},
        {"rating": "n/a"},
        {"reward": 0.3},
        {"loss": 0.0},
        {"feedback": "So quick", "thumbs": "up"},
    ],
    ids=str,
)
def test_what_says_nothing_against_a_reply_keeps_it(rows, said):
    assert learned(rows({"messages": chat("Open?", "At nine."), **said})) == ["At nine."]


def test_a_classifiers_label_is_its_answer(rows):
    assert learned(rows({"prompt": "Spam?", "completion": "No", "label": False})) == ["No"]


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"loss": False},
        {"train": False},
        {"masked": True},
        {"loss_weight": 0.0},
        {"step_loss_mask": 0},
        {"feedback": "down"},
        {"meta": {"scores": {"feedback": 0}}},
    ],
    ids=str,
)
def test_a_flag_on_a_message_keeps_it_as_context(rows, ingest, flag):
    messages = chat("Ferry?", "No idea.", "Please.", "Noon.")
    messages[1] |= flag
    file = rows({"messages": messages})
    for source in (file, ingest(file)["out"]):
        (task,) = read_sft_data(source, False)[0]
        assert task.messages == chat("Ferry?", "No idea.", "Please.", "Noon.")
        assert task.info["trained"] == [3]


def test_a_rating_of_the_whole_reaches_the_turns_that_have_none(rows, ingest):
    messages = chat("a", "bad", "c", "good")
    messages[3]["rating"] = 1
    file = rows({"messages": messages, "rating": 0})
    assert learned(file) == learned(ingest(file)["out"]) == ["good"]


@pytest.mark.parametrize("seed", range(5))
def test_each_way_of_logging_feedback_gives_the_same_turns(rows, ingest, seed):
    rng, calls, notes, expected = random.Random(seed), [], [], []
    for n in range(12):
        texts = []
        for turn in range(rng.randint(1, 4)):
            name = f"{n}-{turn}"
            texts += [f"ask {name}", f"say {name}"]
            said, taught = rng.choice(
                [
                    ({}, [texts[-1]]),
                    ({"feedback": 1}, [texts[-1]]),
                    ({"feedback": 0, "comment": "no"}, []),
                    ({"correction": f"fix {name}"}, [f"fix {name}"]),
                    ({"correction": texts[-1]}, [texts[-1]]),
                    ({"do_not_learn": True}, []),
                    ({"info": {"answer": name}}, [texts[-1]]),
                ]
            )
            calls.append(call(name, chat(*texts)))
            notes.append(said)
            expected += taught

    def turns(*files):
        summary = ingest(*files)
        assert (summary["conversations"], summary["set_aside"]) == (12, 0)
        assert learned(summary["out"]) == sorted(expected)
        found = [m for row in read_jsonl(summary["out"]) for m in row["messages"]]
        for own in (message.get("meta", {}) for message in found):
            # A logged call's own fields are labels too.
            own["answer"] = own.pop("info", {}).get("answer")
        return found

    on_call = rows(*(c | said for c, said in zip(calls, notes, strict=True)), name="on_call")
    apart = [
        {"response_id": c["response"]["id"]} | n for c, n in zip(calls, notes, strict=True) if n
    ]
    rng.shuffle(apart)
    assert turns(on_call) == turns(rows(*apart, name="feedback"), rows(*calls))
    assert learned(on_call) == sorted(expected)


def test_the_output_reads_back_unchanged(rows, ingest, tmp_path):
    log = rows(
        call("a", chat("a", "b"), thumbs="up", answer="b", comment="good"),
        call("b", chat("a", "b", "c", "d"), thumbs="down", correction={"tool_calls": [CALL]}),
        call("c", chat("a", "b", "c", "d", "e", "f")),
    )
    (row,) = read_jsonl(ingest(log)["out"])
    assert row["scores"] == {"thumbs": 0, "feedback": 0} and row["meta"]["comments"] == ["good"]
    assert learned(tmp_path / "traces.jsonl") == ["a call", "b", "f"]
    sl.ingest(tmp_path / "traces.jsonl", out=tmp_path / "again.jsonl")
    (again,) = read_jsonl(tmp_path / "again.jsonl")
    assert (again["messages"], again["scores"]) == (row["messages"], row["scores"])


def test_the_steps_share_the_rating_of_their_answer(rows, ingest):
    steps = [*chat("a", "b", "c"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    steps += [{"role": "tool", "tool_call_id": "c", "content": "x"}, chat("", "d")[1]]
    log = rows(*(call(f"r{n}", steps[:n]) for n in (2, 4, 6)))
    assert learned(ingest(log, rows({"id": "r6", "score": 0}, name="f"))["out"]) == ["b"]
    assert learned(ingest(log, rows({"id": "r2", "score": 0}, name="f"))["out"]) == ["a call", "d"]


def test_a_later_rating_replaces_an_earlier_one(rows, ingest):
    log = rows(call("a", chat("a", "b"), request_id="q"), call("z", chat("y", "z")))
    down, up = ({"request_id": "q", "score": n, "time": f"2026-01-0{n + 1}"} for n in (0, 1))
    assert learned(ingest(log, rows(up, down, name="f"))["out"]) == ["b", "z"]
    assert learned(ingest(log, rows(down, name="f"))["out"]) == ["z"]


def test_a_feedback_table_joins_by_a_named_column(rows, ingest, tmp_path):
    (tmp_path / "f.csv").write_text("Response ID;Solved\na;no\nlost;yes\n")
    log = rows(call("a", chat("a", "b")), call("c", chat("a", "b", "c", "d")))
    summary = ingest(log, tmp_path / "f.csv", feedback="Solved")
    assert learned(summary["out"]) == ["d"] and summary["reasons"] == {"unpaired": 1}
    assert read_jsonl(summary["set_aside_file"])[0]["where"].endswith("f.csv, line 3")


def test_a_reply_that_was_cut_off_costs_only_itself(rows, ingest):
    first = call("a", chat("a", "b"))
    first["response"]["choices"][0]["finish_reason"] = "length"
    assert learned(ingest(rows(first, call("c", chat("a", "b", "c", "d"))))["out"]) == ["d"]


def test_a_rating_that_cannot_be_read_never_counts_as_none(rows, ingest):
    file = rows(call("a", chat("a", "b")), call("c", chat("c", "d"), rating="meh"))
    with pytest.raises(sl.InputError, match="line 2: can't read the rating 'rating: meh'"):
        learned(file)
    summary = ingest(file)
    assert learned(summary["out"]) == ["b"] and summary["found"]["unread_ratings"] == 1


def test_a_graders_pass_does_not_settle_a_rating_that_cannot_be_read(rows):
    with pytest.raises(sl.InputError, match="can't read the rating"):
        learned(rows(call("a", chat("a", "b"), passed=True, rating="meh")))


def test_a_rating_in_metadata_and_a_score_that_is_a_correction(rows, ingest):
    log = rows(call("a", chat("a", "b"), metadata={"thumbs": "down"}), call("c", chat("c", "d")))
    fix = rows({"id": "c", "name": "correction", "value": "e"}, name="f")
    assert learned(ingest(log, fix)["out"]) == ["e"]


def test_stars_need_a_floor(rows):
    file = rows(*({"prompt": f"q{n}", "completion": f"{n}", "rating": n} for n in (1, 3, 5)))
    with pytest.raises(sl.InputError, match=r"line 2: a feedback of 3 .*--min-feedback"):
        learned(file)
    assert learned(file, min_scores={"feedback": 4}) == ["5"]


def test_a_released_trace_is_rated_as_a_whole(rows):
    trace = {"trace_format": 1, "messages": chat("a", "b", "c", "d"), "start": 1}
    other = trace | {"messages": chat("x", "y"), "meta": {"info": {"correction": "z"}}}
    assert learned(rows(trace | {"scores": {"feedback": 0}}, other)) == ["z"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("4/5", 0.8),
        ("1 Star", 0.2),
        ("7 out of 10", 0.7),
        ("80%", 0.8),
        ("★★☆☆☆", 0.4),
        ("-1", -1),
        ("Thumbs-Up!", 1),
        ("6/5", None),
        ("1/0", None),
        ("1/2/2026", None),
        ("9 stars", None),
    ],
)
def test_ratings_in_words(text, value):
    assert parse_number(text) == value


@pytest.mark.parametrize(
    "said",
    [{"correction": text} for text in ("NULL", "\\N", "N/A", "-", "None", [])]
    + [{"corrected": flag} for flag in ("False", "no", 0)],
    ids=str,
)
def test_an_empty_cell_or_a_flag_is_no_correction(rows, ingest, said):
    log = rows(call("a", chat("a", "b")))
    assert learned(ingest(log, rows({"id": "a", "thumbs": "up"} | said, name="f"))["out"]) == ["b"]


@pytest.mark.parametrize("text", ["no", "0", "none", '{"content": "a"}', '{"role": "admin"}'])
def test_a_correction_is_learned_as_it_was_written(rows, text):
    assert learned(rows(call("a", chat("a", "b"), correction=text))) == [text]


@pytest.mark.parametrize(
    "said", [{"score": 0}, {"correct": "no"}, {"verdict": "rejected"}], ids=str
)
def test_a_logged_call_takes_the_names_of_a_feedback_file(rows, ingest, said):
    good, bad = call("a", chat("a", "b")), call("c", chat("c", "d"))
    assert learned(rows(good, bad | said)) == ["b"]
    assert learned(ingest(rows(good, bad), rows({"id": "c"} | said, name="f"))["out"]) == ["b"]


@pytest.mark.parametrize(("name", "reply"), [("response_id", "wro..."), ("id", "wrong")])
def test_a_sheet_that_repeats_the_question_joins_the_logged_call(rows, ingest, name, reply):
    log = rows(call("a", chat("a", "b")), call("c", chat("a", "b", "c", "wrong")))
    row = {name: "c", "question": "c", "answer": reply, "thumbs": "down", "correction": "noon"}
    other = {name: "x", "question": "e", "answer": "f", "thumbs": "up"}
    summary = ingest(log, rows(row, other, name="sheet"))
    assert summary["conversations"] == 2 and learned(summary["out"]) == ["b", "f", "noon"]


def test_an_id_of_several_replies_gives_its_feedback_to_none(rows, ingest):
    log = rows(*(call(n, chat(n, n * 2), request_id="q") for n in "ab"), call("z", chat("y", "z")))
    summary = ingest(log, rows({"request_id": "q", "correction": "c"}, name="f"))
    assert learned(summary["out"]) == ["z"] and summary["reasons"] == {"unpaired": 1}
    summary = ingest(log, rows({"request_id": "q", "score": 1}, name="f"))
    assert (summary["found"]["approved"], summary["found"]["unrated"]) == (0, 3)


@pytest.mark.parametrize("different", [True, False])
def test_a_complaint_masks_every_reply_of_its_id_however_many(rows, ingest, different):
    shared = [
        call(f"r{n}", chat("a", f"reply {n * different}"), request_id="q", session=f"s{n}")
        for n in range(250)
    ]
    log = rows(*shared, call("z", chat("y", "z")))
    summary = ingest(log, rows({"request_id": "q", "score": 0}, name="f"))
    assert summary["found"]["masked"] == 250 and learned(summary["out"]) == ["z"]
    assert ingest(log, rows({"request_id": "q", "score": 1}, name="f"))["found"]["unrated"] == 251


@pytest.mark.parametrize("in_the_log", [True, False])
def test_many_complaints_about_one_shared_id_take_linear_work(
    rows, ingest, monkeypatch, in_the_log
):
    said = [{"id": "q", "thumb": "down", "comment": f"no {n}"} for n in range(400)]
    log = [
        call("q", chat("a", "b"), session=f"s{n}", **(one if in_the_log else {}))
        for n, one in enumerate(said)
    ]
    attached, attach = [], build_rows.attach_feedback
    monkeypatch.setattr(build_rows, "attach_feedback", lambda *a: attached.append(attach(*a)))
    found = ingest(rows(*log, *([] if in_the_log else said)))["found"]
    assert found["bad"] + found["masked"] == len(attached) == 400


def test_a_tables_own_id_is_not_taken_for_the_replys(rows, ingest):
    log = rows(*(call(n, chat(n, f"say {n}")) for n in "123"))
    table = rows({"id": 1, "chat_log_id": 2, "thumb": "down"}, name="f")
    assert ingest(log, table)["reasons"] == {"unpaired": 1}
    summary = ingest(log, table, fields={"response_id": "Chat log ID"})
    assert learned(summary["out"]) == ["say 1", "say 3"]


def test_feedback_on_a_whole_conversation_reaches_all_its_replies(rows, ingest):
    log = rows({"id": "s", "messages": chat("a", "b", "c", "d")}, {"messages": chat("y", "z")})
    assert learned(ingest(log, rows({"id": "s", "score": 0}, name="f"))["out"]) == ["z"]


@pytest.mark.parametrize(
    ("first", "then", "taught"),
    [
        ({"do_not_train": True}, {}, []),
        ({"thumbs": "up"}, {"thumbs": "down"}, []),
        ({"thumbs": "down"}, {"thumbs": "up"}, ["b"]),
        ({"thumbs": "up"}, {"thumbs": "terrible"}, []),
        ({"correction": "c"}, {"rating": 1}, ["c"]),
        ({"score": 0, "rated_at": "2026-12-13"}, {"score": 1, "rated_at": "2026-12-02"}, []),
        ({"score": 0, "time": "12/13/2026"}, {"score": 1, "time": "12/02/2026"}, []),
    ],
    ids=str,
)
def test_feedback_that_comes_twice(rows, ingest, first, then, taught):
    logged, other = call("a", chat("a", "b")), call("z", chat("y", "z"))
    table = rows({"id": "a"} | first, {"id": "a"} | then, name="f")
    assert learned(ingest(rows(logged, other), table)["out"]) == [*taught, "z"]
    if "score" not in first:
        log = rows(logged | first, logged | then, other)
        assert learned(ingest(log)["out"]) == [*taught, "z"]
        assert "terrible" in then.values() or learned(log) == [*taught, "z"]


def test_a_later_approval_of_the_row_does_not_save_a_bad_turn(rows):
    first = {"messages": chat("a", "b"), "feedback": 0}
    assert learned(rows(first, {"messages": chat("a", "b", "c", "d"), "feedback": 1})) == ["d"]


def test_thumbs_and_pairs_are_not_held_to_the_floor_of_stars(rows, ingest):
    said = {"up": {"thumb": "up"}, "down": {"thumb": "down"}, "1": {"stars": 1}, "5": {"stars": 5}}
    said |= {"mixed": {"thumb": "up", "stars": 2}, "same": {"correction": "same"}}
    pair = {"prompt": "?", "chosen": "chosen", "rejected": "no"}
    log = rows(pair, *(call(name, chat(f"{name}?", name)) for name in said))
    out = ingest(log, rows(*({"id": name} | own for name, own in said.items()), name="f"))["out"]
    assert learned(out, min_scores={"feedback": 4}) == ["5", "chosen", "same", "up"]
    with pytest.raises(sl.InputError, match="a feedback of 1 is not on a scale"):
        learned(out)


def test_a_correction_stays_with_its_conversation_in_a_holdout(rows, ingest):
    log = rows(call("a", chat("a", "b"), correction="x"), call("c", chat("a", "b", "c", "d")))
    whole, fixed = read_sft_data(ingest(log)["out"], False)[0]
    assert whole.cluster == fixed.cluster is not None


def test_a_bad_call_is_no_label_even_as_history(rows, tmp_path):
    tools = [{"name": "find"}]
    calling = [*chat("a"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    later = [*calling, {"role": "tool", "tool_call_id": "c", "content": "x"}, chat("", "b")[1]]
    other = [*chat("z"), calling[1]]
    log = [call("1", calling, thumbs="down"), call("2", later), call("3", other)]
    data = rows(*(row | {"tools": tools} for row in log))
    (task,) = sl.tasks(env="toolcall", data=data)
    assert task.messages == chat("z")


def test_a_spreadsheet_is_read_by_its_own_column_names(ingest, tmp_path):
    (sheet := tmp_path / "qa.csv").write_text(
        "Ticket,Bot said,QA,Better answer\na,b,bad,c\nd,e,good,\n"
    )
    fields = {"prompt": "Ticket", "response": "Bot said"}
    assert ingest(sheet, fields=fields)["found"]["other_fields"].keys() == {"qa", "better_answer"}
    summary = ingest(sheet, fields=fields | {"correction": "Better answer"}, feedback="QA")
    assert learned(summary["out"]) == ["c", "e"] and not summary["found"]["other_fields"]
    with pytest.raises(sl.InputError, match="no row has a column named 'Beter'"):
        ingest(sheet, fields=fields | {"correction": "Beter"})


def test_openais_chunks_are_joined_and_a_dropped_stream_is_cut_off(rows, ingest):
    def streamed(name, *deltas, end):
        choices = [{"index": 0, "delta": delta} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": end})
        chunks = [{"id": name, "object": "chat.completion.chunk", "choices": [c]} for c in choices]
        return {"request": {"messages": chat(name)}, "response": chunks}

    opened = {"index": 0, "id": "c", "function": {"name": "find", "arguments": '{"a"'}}
    closed = {"index": 0, "function": {"arguments": ": 1}"}}
    log = rows(
        streamed("a", {"role": "assistant", "content": "At "}, {"content": "nine."}, end="stop"),
        streamed("b", {"content": "At "}, end=None),
        streamed("c", {"tool_calls": [opened]}, {"tool_calls": [closed]}, end="tool_calls"),
    )
    out = ingest(log)["out"]
    assert learned(out) == ["At nine.", "a call"]
    (made,) = read_jsonl(out)[2]["messages"][1]["tool_calls"]
    assert made == CALL | {"function": {"name": "find", "arguments": '{"a": 1}'}}
