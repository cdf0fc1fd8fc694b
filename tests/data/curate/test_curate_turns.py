"""Each reply is learned, masked, corrected and made a task by itself."""

import json

import pytest
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
from stemloop.data.curate import analyze as examine
from stemloop.data.curate import select_tasks as choose_tasks
from stemloop.envs.loading import read_tasks
from stemloop.envs.math.env import Math
from stemloop.envs.toolcall import ToolCall


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calls(id, *turns, **fields):
    """A request log of one conversation. A turn is a question, an answer and the call's fields."""
    history = []
    for n, (question, answer, *more) in enumerate(turns, 1):
        history.append(question if isinstance(question, dict) else user(question))
        reply = answer if isinstance(answer, dict) else said(answer)
        choices = [{"index": 0, "message": reply, "finish_reason": "stop"}]
        response = {"id": f"{id}{n}", "object": "chat.completion", "choices": choices}
        response["usage"] = {"prompt_tokens": 10 * n, "completion_tokens": n}
        request = {"model": "big", "messages": list(history), **fields}
        yield {"request": request, "response": response, **(more[0] if more else {})}
        history.append(reply)


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture
def logged(curated, tmp_path):
    """Ingest a log and a file of feedback, and curate the result."""

    def run(log, feedback=(), **options):
        files = {tmp_path / "log.jsonl": list(log), tmp_path / "feedback.jsonl": feedback}
        for file, rows in files.items():
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        sl.ingest(*(file for file in files if files[file]), out=tmp_path / "ingested.jsonl")
        return curated(tmp_path / "ingested.jsonl", **{"holdout": 0} | options)

    return run


def by_request(got):
    return {task["messages"][-1]["content"]: task for task in got.tasks}


def references(got):
    return {
        request: (task.get("reference", {}).get("content"), task.get("label_origin"))
        for request, task in by_request(got).items()
    }


FERRY = [("Monday?", "9"), ("Sunday?", "3"), ("Pier?", "Pier 1"), ("Price?", "Ten.")]
FEEDBACK = [
    {"id": "a1", "score": 1},
    {"id": "a2", "score": 0},
    {"id": "a3", "score": 0, "correction": "Pier 4"},
]


def test_a_log_and_its_feedback_give_sft_data_tasks_and_pairs(logged):
    got = logged(calls("a", *FERRY), FEEDBACK)
    whole, correction = got.kept
    assert [m.get("weight") for m in whole["messages"][1::2]] == [None, 0, 0, None]
    assert got.learned == ["9", "Ten.", "Pier 4"] and correction["meta"]["curated"] is True
    assert references(got) == {
        "Monday?": ("9", "approval"),
        "Sunday?": (None, None),
        "Pier?": ("Pier 4", "correction"),
        "Price?": ("Ten.", "unrated"),
    }
    assert [task["id"] for task in got.tasks] == ["a1", "a1/turn-2", "a1/turn-3", "a1/turn-4"]
    assert [task.get("follow_up") for task in got.tasks] == [None, True, True, True]
    history = [user("Monday?"), said("9"), user("Sunday?"), said("3"), user("Pier?")]
    (pair,) = got.pairs
    assert pair["prompt"] == by_request(got)["Pier?"]["messages"] == history
    assert (pair["chosen"], pair["rejected"]) == ([said("Pier 4")], [said("Pier 1")])
    assert got.report["turns"] == {
        "learned": {"correction": 1, "approval": 1, "unrated": 1},
        "masked": {"feedback": 1, "corrected": 1},
    }
    assert got.report["corrections"] == {"found": 1, "added": 1, "learned": 1}


def test_the_command_prints_what_became_of_the_turns(logged, tmp_path):
    logged(calls("a", *FERRY), FEEDBACK)
    flags = ["curate", f"{tmp_path}/ingested.jsonl", "--out", f"{tmp_path}/again"]
    printed = CliRunner().invoke(app, flags).stdout
    assert "3 replies: 1 correction, 1 approval, 1 unrated" in printed
    assert "1 feedback, 1 corrected" in printed and "pairs     1 train" in printed
    printed = CliRunner().invoke(app, [*flags, "--no-follow-ups"]).stdout
    assert "1 train, 0 test; 0 are follow-ups" in printed


def test_unrated_drop_acts_by_turn(logged):
    got = logged(calls("a", *FERRY), FEEDBACK, unrated="drop")
    assert got.learned == ["9", "Pier 4"] and references(got)["Price?"] == (None, None)
    assert len(got.kept[0]["messages"]) == 2 and got.kept[0]["scores"] == {"feedback": 1}


def test_curating_its_own_files_learns_no_bad_reply(logged, curated, tmp_path):
    first = logged(calls("a", *FERRY), FEEDBACK)
    again = curated(first.kept, holdout=0)
    assert again.learned == first.learned and len(again.pairs) == 1
    assert again.report["turns"]["learned"] == first.report["turns"]["learned"]
    assert not curated(first.tasks).learned


def test_an_unrated_copy_of_a_bad_reply_is_not_learned(curated, make):
    rows = [
        make.chat("Where?", said("Nowhere.", feedback=0), id="rated"),
        make.chat("Where?", "Nowhere.", "Really?", "No, in Oslo.", id="goes on"),
        make.chat("When?", said("Never.", correction="At six."), "Ok?", "Yes.", id="corrected"),
        make.chat("When?", "Never.", id="copy"),
    ]
    got = curated(rows, holdout=0)
    assert got.learned == ["No, in Oslo.", "Yes.", "At six."] and got.why["copy"] == "bad_copy"
    assert references(got)["Where?"] == (None, None)
    # The task of "corrected" is its last request, so that of "copy" keeps its id.
    assert by_request(got)["When?"].items() >= {"id": "copy", "label_origin": "correction"}.items()


def test_copies_that_were_rated_on_different_turns_pool_their_ratings(curated, make):
    def copy(**rated):
        replies = [said(text, **rated.get(text, {})) for text in "abc"]
        return make.chat("A?", replies[0], "B?", replies[1], "C?", replies[2])

    rows = [copy(a={"feedback": 1}), copy(b={"feedback": 1}), copy(c={"correction": "z"})]
    got = curated(rows, unrated="drop")
    assert sorted(got.learned) == ["a", "b", "z"] and references(got)["C?"] == ("z", "correction")


def test_a_fault_costs_only_the_turns_that_it_spoils(curated, make):
    good, bad = make.call({"order": "A1"}), make.call({"order": 5})
    refusal = "Sorry, I can't help with that."
    cases = {
        "recovers": ([bad, make.result("no"), good, make.result(), "Done."], ["refund", "Done."]),
        "refuses": ([refusal, "Please?", "Fine."], ["Fine."]),
        "empty": ([good, make.result(), " "], ["refund"]),
        "thanks": (["Moved.", "Lovely, thanks!"], ["Moved."]),
        "hands off": ([good, make.result("Transferred.")], ["refund"]),
        "dangles": (["Sure.", "Go.", good, said("Done."), "And?", "More."], ["Sure."]),
        "unparsed": (["Sure.", "Go.", make.call('{"order')], ["Sure."]),
        "cut off": (["Sure.", "Go.", "It was a"], ["Sure."]),
    }
    for name, (turns, learned) in cases.items():
        ending = {"finish_reason": "length"} if name == "cut off" else {}
        got = curated([make.chat("Help?", *turns, tools=make.tools, feedback=1, **ending)])
        (row,) = got.kept
        assert got.learned == learned and row["status"] == "ok", name
        assert row["messages"][-1]["role"] == "assistant" and "weight" not in row["messages"][-1]
        assert "Lovely, thanks!" not in by_request(got)


def test_no_follow_up_has_a_broken_history(logged, make):
    turns = [("Refund?", make.call({"order": "A"})), ("Hello?", "Yes."), ("And?", "No.")]
    got = logged(calls("a", *turns))
    assert list(by_request(got)) == ["Refund?"]
    assert got.report["tasks"]["left_out"] == {"broken_history": 2}


def test_a_last_call_that_failed_spoils_no_earlier_reply(logged):
    first, failed = calls("a", ("Monday?", "9", {"thumbs": "up"}), ("Sunday?", "x"))
    assert logged([first, {"request": failed["request"], "error": "rate limit"}]).learned == ["9"]


def test_few_shot_turns_alone_keep_no_row(curated, make):
    rows = [make.chat("Example?", "Shown.", make.prose(i), "Yes." * i, id=i) for i in range(4)]
    got = curated(rows)
    assert got.why == {"0": "empty_reply"} and len(got.tasks) == 4


def test_a_label_goes_to_its_own_turn(logged):
    got = logged(calls("a", ("Monday?", "9"), ("Sunday?", "14", {"thumbs": "up", "answer": "14"})))
    first, second = got.tasks
    assert second["answer"] == "14" and "answer" not in first and first["unlabelled"] is True


def test_an_answers_labels_also_go_to_the_task_that_opens_its_run(logged, make):
    steps = [
        ("Refund A?", make.call({"order": "A"})),
        (make.result("one"), make.call({"order": "B"})),
    ]
    labels = {"answer": "7", "expected_calls": [], "thumbs": "up"}
    got = logged(calls("a", *steps, (make.result("two"), "7", labels), tools=list(make.tools)))
    assert [task.get("answer") for task in got.tasks] == ["7", None, "7"]
    wanted = [[{"name": "refund", "arguments": {"order": order}}] for order in "AB"]
    assert [task["expected_calls"] for task in got.tasks] == [*wanted, []]


def test_a_task_has_what_shaped_its_request(logged):
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}
    turns = [("Monday?", "{}", {"latency_ms": 250}), ("Sunday?", "{ }", {"latency_ms": 500})]
    got = logged(calls("a", *turns, response_format=shape, tool_choice="none"))
    for n, task in enumerate(got.tasks, 1):
        assert (task["response_format"], task["tool_choice"]) == (shape, "none")
        assert (task["logged"]["model"], task["logged"]["seconds"]) == ("big", n / 4)
        assert sum(task["logged"]["usage"].values()) == 11 * n


def test_a_labelled_prompts_history_is_not_learned(curated, make):
    got = curated([make.chat("Refund?", "Never.", "Why not?", id="a", expected_calls=[])])
    assert got.why == {"a": "no_reply"} and list(by_request(got)) == ["Why not?"]


def test_a_users_own_reference_stays(curated, make):
    (task,) = curated([make.chat("Why?", "So.", feedback=1, reference="Because.")]).tasks
    assert task["reference"] == "Because." and "label_origin" not in task


@pytest.mark.parametrize(
    ("fields", "count"),
    [({}, 2), ({"user_id": 7}, 2), ({"answer": 7}, 1), ({"gold": 7}, 1), ({"task_id": "t"}, 1)],
)
def test_an_episode_of_a_labelled_task_is_one_task(curated, make, fields, count):
    row = make.chat("Refund?", make.call({"order": "A"}), make.result(), "Done.", id="a", **fields)
    got = curated([row])
    assert len(got.tasks) == count and got.tasks[0]["id"] == "a"
    forced = curated([row], follow_ups=True).tasks
    assert len(forced) == 2 and "answer" not in forced[1] and forced[1]["follow_up"] is True


def test_an_environment_plays_only_the_tasks_that_it_can(logged, make):
    def refund(order: str) -> str:
        """Refund an order."""

    steps = [("Refund A?", make.call({"order": "A"})), (make.result(), "Done.", {"thumbs": "up"})]
    log = calls("a", *steps, ("Sure?", "Yes."), tools=list(make.tools))
    file = str(logged(log).out / "train_tasks.jsonl")

    def played(env):
        return [task.id for task in read_tasks(env, file)]

    assert played(sl.Env()) == ["a1", "a1/turn-2", "a1/turn-3"]
    assert played(sl.Env(tools=[refund])) == ["a1"]
    assert played(ToolCall()) == ["a1", "a1/turn-2"]
    logged(calls("a", ("Hi!", "Hello."), ("2 + 2?", "4", {"answer": "4"}), ("Sure?", "Yes.")))
    assert played(Math()) == ["a1/turn-2"]


def test_a_grader_grades_each_turn_by_its_own_label(logged):
    def right(task, trace):
        return trace.reply == task.info["gold"]

    turns = [("Monday?", "9", {"gold": "9"}), ("Sunday?", "3", {"gold": "14"}), ("Pier?", "1")]
    got = logged(calls("a", *turns, ("Price?", "10", {"gold": "10"})), env=right)
    assert got.learned == ["9", "10"] and references(got)["Price?"] == ("10", "approval")
    assert got.report["turns"]["masked"] == {"grader": 1, "ungraded": 1}


def test_a_correction_must_pass_the_checks_too(curated, make):
    wrong = make.call({"order": "A"}) | {"correction": make.call({"order": 5})}
    refusal = said("Here is how.", correction="Sorry, I can't help with that.")
    rows = [make.chat("Refund?", wrong, tools=make.tools), make.chat("Pick a lock?", refusal)]
    got = curated(rows)
    assert got.learned == [refusal["correction"]] and len(got.pairs) == 1
    assert references(got)["Refund?"] == (None, None)


def test_a_correction_that_was_taken_back_is_not_learned(curated, make):
    rows = [
        make.chat("When?", said("Never.", correction=text), id="a") for text in ("Six.", "Ten.")
    ]
    got = curated(rows)
    assert got.learned == ["Ten."] and [pair["chosen"] for pair in got.pairs] == [[said("Ten.")]]


@pytest.mark.parametrize("ingested", [False, True])
def test_an_older_recordings_corrected_row_is_a_correction(curated, logged, make, ingested):
    def recorded(id, reply, **fields):
        return make.chat("I am al@mail.test", reply, id=id, trace_format=1, start=1, **fields)

    rows = [recorded("r", "No, al@mail.test"), recorded("r", "No, al@mail.test", feedback=0)]
    rows.append(recorded("r/corrected", "Hi al@mail.test", feedback=1, meta={"corrects": "r"}))
    got = (logged if ingested else curated)(rows)
    ((task,), (pair,)) = got.tasks, got.pairs
    assert (task["id"], task["label_origin"]) == ("r/corrected", "correction")
    address = pair["prompt"][0]["content"].removeprefix("I am ")
    assert [pair["chosen"], pair["rejected"]] == [[said(f"{x} {address}")] for x in ("Hi", "No,")]
    assert "al@mail.test" not in got.text


def test_a_correction_hides_what_only_a_later_turn_shows_to_be_private(logged):
    turns = [("It is 4155550132", "Eh?", {"correction": "Noted 4155550132."})]
    got = logged(calls("a", *turns, ("That is my phone: 4155550132", "Ok.")))
    (pair,) = got.pairs
    number = pair["prompt"][0]["content"].split()[-1]
    assert pair["chosen"] == [said(f"Noted {number}.")] and "4155550132" not in got.text


def test_preference_rows_stay_pairs(curated):
    rows = [{"prompt": "Why?", "chosen": "So.", "rejected": bad} for bad in ("Eh.", "No.", "No.")]
    got = curated(rows)
    assert got.learned == ["So."]
    assert [pair["rejected"] for pair in got.pairs] == [[said("Eh.")], [said("No.")]]


def test_a_conversation_and_a_shared_opening_stay_on_one_side(logged, make):
    log = []
    for i in range(40):
        turns = [(make.prose(i), "One.", {"correction": "Uno."}), (make.prose(-i - 1), "Two.")]
        log += calls(f"c{i}-", ("What do you sell?", "Lamps."), *turns)
    got = logged(log, holdout=0.3)
    assert got.test_preferences and len(got.pairs) == 40 and len(got.tasks) == 81
    assert len({row["cluster"] for row in got.kept}) == 40
    assert [t for t in got.tasks if len(t["messages"]) == 1] == got.train_tasks[:1]


def test_an_evaluation_sets_follow_ups_are_excluded_but_not_its_stock_phrases(
    curated, make, tmp_path
):
    secret, stock = make.prose("secret"), "Yes please go ahead and do that now"
    held = [make.chat(make.prose(f"held {text}"), "Ok.", text) for text in (secret, stock)]
    (tmp_path / "eval.jsonl").write_text("\n".join(map(json.dumps, held)))
    rows = [make.chat(make.prose(i), "Sure?", stock, "Done.") for i in range(6)]
    rows += [
        make.chat(secret, "A.", id="opens"),
        make.chat("Other?", "B.", secret, "C.", id="later"),
    ]
    got = curated(rows, exclude=tmp_path / "eval.jsonl")
    assert got.why == {"opens": "near_eval", "later": "near_eval"} and len(got.tasks) == 12


def test_a_row_without_an_id_gets_the_one_that_it_always_got(curated, make):
    result = make.result("al@mail.test") | {"name": "refund"}
    got = curated([make.chat("Refund al@mail.test", make.call({"order": "A"}), result, "Done.")])
    assert got.kept[0]["id"] == got.tasks[0]["id"] == "0bcbdc9ba09e2138"


def test_a_follow_ups_id_takes_no_rows_id(curated, make):
    rows = [make.chat("A?", "a", "B?", "b", id="x"), make.chat("C?", "c", id="x/turn-1")]
    rows += [make.chat("D?", "d", id="x"), make.chat("E?", "e", id="x-2")]
    ids = {request: task["id"] for request, task in by_request(curated(rows)).items()}
    assert ids == {"A?": "x/turn-1+", "B?": "x", "C?": "x/turn-1", "D?": "x-3", "E?": "x-2"}


def test_a_long_conversations_tasks_are_limited_and_labelled_ones_come_first(logged, monkeypatch):
    monkeypatch.setattr(examine, "MAX_FOLLOW_UP_BYTES", 150)
    got = logged(calls("a", *FERRY), FEEDBACK)
    assert list(by_request(got)) == ["Monday?", "Pier?"]
    assert got.report["tasks"]["left_out"] == {"too_long": 2}


def test_follow_ups_never_make_a_file_too_large_to_read(curated, make, monkeypatch):
    monkeypatch.setattr(choose_tasks, "MAX_TASK_BYTES", 40_000)
    rows = [
        make.chat(make.prose(i, 50), said("A.", feedback=1 if i < 5 else None), "And?", "B.", id=i)
        for i in range(30)
    ]
    got = curated(rows, holdout=0)
    assert (got.out / "train_tasks.jsonl").stat().st_size < 40_000 and len(got.tasks) < 60
    wanted = {str(i) for i in range(30)} | {f"{i}/turn-1" for i in range(5)}
    assert wanted <= {task["id"] for task in got.tasks}
    assert len(curated(rows, follow_ups=True).tasks) == 60


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Why?", "completion": "So.", "rating": "meh"}, "can't read the rating"),
        ({"prompt": "Why?", "completion": "So.", "correctness": 3}, "not on a scale"),
        ({"id": "a", "score": 0}, "feedback on another row"),
    ],
)
def test_a_rating_that_would_be_lost_stops_the_command(curated, make, row, message):
    with pytest.raises(sl.InputError, match=f"traces.jsonl, line 2.*{message}"):
        curated([make.chat("How?", "Thus.", id="a"), row])


INVOICE = {"type": "object", "required": ["vendor", "total"]}
STRICT = {"type": "json_schema", "json_schema": {"name": "i", "strict": True, "schema": INVOICE}}
WHOLE = '{"vendor":"Zed","total":3}'


@pytest.fixture(params=["raw", "ingested"])
def either(request, curated, logged):
    return logged if request.param == "ingested" else lambda log: curated(list(log), holdout=0)


def test_replies_and_corrections_must_fit_the_response_format(either, make):
    turns = [
        ('{"vendor":"A","total":1}', {"correction": '{"total":5}'}),
        ('{"vendor":"B","total":2}', {"correction": "total should be 3"}),
        ('{"vendor":"Zed"', {"feedback": 1}),
        ('{"vendor":"C","total":NaN}', {}),
        ('{"total":3}', {"correction": WHOLE}),
    ]
    log = [
        call
        for n, turn in enumerate(turns)
        for call in calls(f"r{n}", (make.prose(n), *turn), response_format=STRICT)
    ]
    got = either(log)
    assert got.learned == [WHOLE]
    assert got.report["turns"]["masked"] == {"bad_format": 5, "corrected": 2}
    assert [t["reference"]["content"] for t in got.tasks if "reference" in t] == [WHOLE]
    assert [pair["chosen"][0]["content"] for pair in got.pairs] == [WHOLE]


def test_json_mode_binds_only_the_answers_that_it_was_set_for(either, make):
    mode, thought = {"response_format": {"type": "json_object"}}, '<think>Hm</think>\n{"a":1}'
    log = [
        *calls("a", ("Refund it", make.call({"order": "1"})), **mode),
        *calls("b", ("Think first", thought), **mode),
        *calls("c", ("Name a colour", "Red"), **mode),
        *calls("d", ("Say anything", "Fine"), response_format={"type": "text"}),
        make.chat("Who are you?", "A bot.", "Now as JSON", "I am a bot.", **mode),
    ]
    got = either(log)
    assert sorted(got.learned) == [thought, "A bot.", "Fine", "refund"]
    assert got.report["turns"]["masked"] == {"bad_format": 2}


def test_a_turns_own_bad_rating_beats_the_approval_of_a_whole_row(either, make):
    first = "Monday?", make.call({"order": "1"}), make.result(), "Wrong"
    got = either([make.chat(*first, feedback=0), make.chat(*first, "Sunday?", "3", feedback=1)])
    assert got.learned == ["3"]
    assert [t["reference"]["content"] for t in got.tasks if "reference" in t] == ["3"]


def test_a_bad_ending_does_not_spoil_the_opening_of_a_good_conversation(curated, make):
    ends = ("Never", 0), ("3", 1)
    got = curated([make.chat("Monday?", "9", "Sunday?", end, feedback=n) for end, n in ends])
    assert got.learned == ["9", "3"]


@pytest.mark.parametrize("then", [{}, {"feedback": 0}, {"feedback": 1, "correct": 1, "tag": "x"}])
@pytest.mark.parametrize("first", [{"do_not_train": True}, {"correction": "Noon"}])
def test_a_call_logged_again_keeps_its_mask_or_correction(curated, first, then):
    log = [call for fields in (first, then) for call in calls("a", ("Sunday?", "3", fields))]
    log = [call | {"id": f"line {n}"} for n, call in enumerate(log)]
    got, right = curated(log), list(filter(None, [first.get("correction")]))
    assert got.learned == right
    assert [t["reference"]["content"] for t in got.tasks if "reference" in t] == right


def test_only_the_later_of_two_recorded_corrections_is_learned(curated, make):
    stored = {"trace_format": 1, "start": 1}
    wrong = make.chat("Sunday?", "3", feedback=0, id="b", meta={"route": "chat"}, **stored)
    stored |= {"id": "b/corrected", "meta": {"corrects": "b"}, "feedback": 1}
    first, second = (make.chat("Sunday?", text, **stored) for text in ("Ten", "Noon"))
    got = curated([wrong, first, wrong, second])
    assert got.learned == ["Noon"]
    assert [pair["chosen"][0]["content"] for pair in got.pairs] == ["Noon"]
    assert references(got) == {"Sunday?": ("Noon", "correction")}
