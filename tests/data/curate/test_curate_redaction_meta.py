"""Redaction of what a message's meta holds."""

import json
from copy import deepcopy

import pytest

from stemloop.data.curate.chat import Chat
from stemloop.data.curate.pii.detect import PiiMatch
from stemloop.data.curate.pii.public import ContactSurvey, find_row_contacts
from stemloop.data.curate.pii.redact import RedactionRules, redact

MAIL, PHONE, KEY = "ann.lee@acme.com", "4155550132", "sk-proj-" + "a1B2" * 8


def reply(content="", **arguments):
    call = {"type": "function", "function": {"name": "send", "arguments": arguments}}
    return {"role": "assistant", "content": content} | ({"tool_calls": [call]} if arguments else {})


def chat(ask, answer="Ok.", later="Thanks", tools=(), **meta):
    answered = reply(answer) | ({"meta": meta} if meta else {})
    messages = [{"role": "user", "content": ask}, answered, {"role": "user", "content": later}]
    return Chat("line 1", messages, list(tools))


def notes(value):
    schema = {"type": "object", "description": value}
    return {
        "correction": reply(value, to=value),
        "rejected": reply(value, to=value),
        "comments": [value],
        "unread": [value],
        "info": {"answer": value},
        "response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": schema}},
        "usage": {"note": value},
    }


def test_meta_gets_the_stand_ins_of_its_row():
    given = chat(MAIL, **notes(MAIL))
    before = deepcopy(given)
    clean, masked, kinds = redact(given)
    new = clean.messages[0]["content"]
    assert new != MAIL and clean.messages[1]["meta"] == notes(new)
    assert masked.messages[1]["meta"]["correction"] == reply("[EMAIL_1]", to="[EMAIL_1]")
    assert kinds == ["email"] and given == before


@pytest.mark.parametrize("field", notes(""))
@pytest.mark.parametrize(
    ("text", "value"),
    [(MAIL, MAIL), (KEY, KEY), (f"My phone is {PHONE}", PHONE), (f"a,phone\nb,{PHONE}", PHONE)],
)
def test_a_value_that_only_meta_holds_goes(field, text, value):
    clean, masked, _ = redact(chat("Hi", **{field: notes(text)[field]}))
    assert value not in json.dumps([clean.messages, masked.messages])
    assert [original for _, _, original in clean.originals] == [value]


def test_a_comment_or_a_correction_marks_a_bare_number_in_the_messages():
    for meta in ({"comments": [f"Wrong phone: {PHONE}"]}, {"correction": reply(phone=PHONE)}):
        assert redact(chat(f"Try {PHONE}", **meta)).masked.messages[0]["content"] == "Try [PHONE_1]"


def test_names_are_looked_for_in_meta_but_not_in_the_models_name():
    def names(texts):
        return [PiiMatch("name", "Claude", "claude") for text in texts if "Claude" in text]

    meta = {"model": "Claude 4", "info": {"arguments": {}, "owner": "Claude"}}
    got = redact(chat("Hi", **meta), RedactionRules(find_more=names)).chat.messages[1]["meta"]
    assert got["model"] == "Claude 4" and got["info"]["owner"] != "Claude"


def test_ids_counts_and_scores_stay():
    facts = {
        "id": "4821-415-555-0199",
        "model": "llama-4821",
        "usage": {"input_tokens": 4821, "details": {"cached": 4821}},
        "seconds": 4821.5,
        "scores": {"pass": 0.75, "password": 4821, "judge": None},
    }
    given = chat("My PIN is 4821, I am 0.75 sure", **facts)
    given.meta = {"usage": facts["usage"], "highest": facts["scores"]}
    clean, _, kinds = redact(given)
    assert clean.meta == given.meta
    assert clean.messages[1]["meta"] == facts and kinds == ["key"]
    assert "4821" not in clean.messages[0]["content"]


def test_an_id_or_a_models_name_that_holds_a_private_value_loses_it():
    given = chat(f"Call me at {PHONE}", id=f"sms-{PHONE}-2", model=f"https://llm.test/?key={KEY}")
    ask, answer, _ = redact(given).chat.messages
    assert answer["meta"]["id"] == f"sms-{ask['content'][-10:]}-2" and PHONE not in str(answer)
    assert answer["meta"]["model"].startswith("https://llm.test/?key=") and KEY not in str(answer)
    assert MAIL not in str(redact(chat("Hi", id=f"{MAIL}/7")).chat.messages)


@pytest.mark.parametrize("ask", ["Hi", MAIL])
def test_two_logs_of_one_conversation_look_the_same(ask):
    plain = redact(chat(ask))
    for n in range(2):
        logged = redact(chat(ask, id=f"resp_{n}", usage={"input_tokens": n}, seconds=n / 2))
        assert logged.masked == plain.masked and logged.chat.originals == plain.chat.originals


def test_a_row_that_is_named_after_its_response_gets_the_same_stand_ins():
    given = chat(MAIL, id="resp_1")
    given.id = "resp_1"
    clean = redact(given).chat
    assert clean.id == "resp_1" and clean.originals == redact(chat(MAIL)).chat.originals


def test_feedback_changes_no_other_stand_in_or_label():
    plain = redact(chat("Hi", later=MAIL))
    rated = redact(chat("Hi", later=MAIL, comments=["Ask bo@x.org"], scores={"feedback": 0}))
    assert rated.chat.messages[2] == plain.chat.messages[2]
    assert rated.masked.messages[2]["content"] == "[EMAIL_1]"
    assert rated.masked.messages[1]["meta"]["scores"] == {"feedback": 0}


@pytest.mark.parametrize(("pattern", "reason"), [("^415", "redaction"), (r"^\d+$", "")])
def test_a_correction_or_a_structured_reply_must_still_match_its_schema(pattern, reason):
    schema = {"properties": {"phone": {"pattern": pattern}}}
    tools = [{"type": "function", "function": {"name": "send", "parameters": schema}}]
    wanted = {"type": "json_schema", "json_schema": {"name": "r", "schema": schema}}
    answer = json.dumps({"phone": PHONE})
    for given in (
        chat("Hi", tools=tools, correction=reply(phone=PHONE)),
        chat("Hi", answer, response_format=wanted),
        chat("Hi", correction=reply(answer), response_format=wanted),
    ):
        assert redact(given).chat.reason == reason


def test_a_correction_does_not_keep_the_hash_of_its_conversation():
    given = chat(MAIL)
    given.id, given.meta = "a1" * 12 + ":1/corrected", {"source": "log", "corrects": "a1" * 12}
    assert "a1a1" not in str(redact(given).chat)


def test_a_contact_that_only_corrections_give_can_be_the_companys():
    survey = ContactSurvey()
    for n in range(6):
        given = chat(f"Question {n}", correction=reply("Please write to shop@acme.com."))
        survey.add(find_row_contacts(given))
    assert survey.public() == ["shop@acme.com"]


def test_no_file_holds_what_feedback_shows_to_be_private(curated):
    said = {"comment": f"Her phone is {PHONE}, copy {MAIL}", "correction": f"Use {KEY}"}
    got = curated(
        [{"messages": [{"role": "user", "content": f"Try {PHONE}"}, reply("No.") | said]}]
    )
    written = "".join(file.read_text() for file in got.out.iterdir())
    assert got.kept[0]["messages"][-1]["content"].startswith("Use sk-proj-")
    assert not any(value in written for value in (PHONE, MAIL, KEY))
