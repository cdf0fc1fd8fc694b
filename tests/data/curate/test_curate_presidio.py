import json
import pickle
import socket

import pytest
import spacy

import stemloop as sl
from stemloop.data.curate.pii.presidio import Presidio
from stemloop.data.curate.pii.redact import RedactionRules


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    tried = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *where, **_: tried.append(where) or [])
    yield
    assert tried == []


@pytest.fixture(params=["rules", "en_core_web_sm"])
def pipeline(request, tmp_path):
    """Real spaCy with a list of names and, where it is installed, with a trained model."""
    if request.param != "rules":
        return pytest.importorskip(request.param).__name__
    nlp = spacy.blank("en")
    nlp.add_pipe("entity_ruler").add_patterns([{"label": "PERSON", "pattern": "Maria Johnson"}])
    nlp.to_disk(tmp_path / "pipeline")
    return str(tmp_path / "pipeline")


def test_names_get_one_stand_in_throughout(curated, make, pipeline):
    turns = [
        "My name is Maria Johnson and I live in Paris. Write to mj@mail.test about order 12345678.",
        make.call({"order": "Maria Johnson"}),
        make.result(json.dumps({"last": "Johnson"})),
        "Thank you, Maria.",
    ]
    got = curated([make.chat(*turns, tools=make.tools)], presidio=pipeline)
    asked, call, result, reply = got.kept[0]["messages"]
    first, last = asked["content"].split()[3:5]
    assert "Maria" not in got.text and "Johnson" not in got.text
    assert json.loads(call["tool_calls"][0]["function"]["arguments"])["order"] == f"{first} {last}"
    assert json.loads(result["content"]) == {"last": last}
    assert reply["content"] == f"Thank you, {first}."
    assert "in Paris" in asked["content"] and "order 12345678" in asked["content"]
    assert got.report["redactions"] == {"email": 1, "name": 2}


def test_a_pipeline_that_is_missing_or_knows_no_names_is_refused(curated, make, tmp_path):
    with pytest.raises(sl.InputError, match="python -m spacy download"):
        curated([make.chat("Hi", "Ok.")], presidio="en_core_web_absent")
    spacy.blank("en").to_disk(tmp_path / "blank")
    with pytest.raises(sl.InputError, match="does not find people's names"):
        curated([make.chat("Hi", "Ok.")], presidio=str(tmp_path / "blank"))


def test_a_worker_is_sent_only_the_pipelines_name_and_loads_it_once(pipeline):
    sent = pickle.dumps(RedactionRules(find_more=Presidio(pipeline)))
    first, second = (pickle.loads(sent).find_more for _ in range(2))
    assert len(sent) < 500 and first is second
    assert [one.text for one in first(["My name is Maria Johnson."])] == ["Maria", "Johnson"]
