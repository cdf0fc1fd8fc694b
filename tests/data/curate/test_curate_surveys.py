"""What is learned from a whole file must not depend on which process read which row."""

import os
import pickle
import subprocess
import sys

from stemloop.data.curate.boilerplate import Boilerplate, collect_requests, split_words, text_hash
from stemloop.data.curate.chat import Chat
from stemloop.data.curate.pii.public import ContactSurvey, tools_and_system

WORKER = """
import pickle, sys
from stemloop.data.curate.pii.public import find_row_contacts
from stemloop.data.curate.boilerplate import collect_requests
batches = [
    (collect_requests(chat.messages for chat in batch), [find_row_contacts(chat) for chat in batch])
    for batch in pickle.load(sys.stdin.buffer)
]
pickle.dump(batches, sys.stdout.buffer)
"""


def test_batches_that_another_process_read_add_up(make):
    system = {"role": "system", "content": "Our hotline is (415) 555-0199."}
    template = f"Translate this: {make.prose('template', 60)}"
    rows = [
        make.chat(system, "Example?", "Answer.", f"{template} {make.prose(n, 5)}", "Ok.", id=n)
        for n in range(30)
    ]
    chats = [Chat(f"line {n}", row["messages"], meta={"user": n}) for n, row in enumerate(rows)]
    sent = pickle.dumps([chats[at : at + 7] for at in range(0, 30, 7)])
    env = os.environ | {"PYTHONHASHSEED": "12345"}
    read = subprocess.check_output([sys.executable, "-c", WORKER], input=sent, env=env)

    boilerplate, survey = Boilerplate(), ContactSurvey()
    for requests, sightings in pickle.loads(read):
        boilerplate.add(requests)
        for sighting in sightings:
            survey.add(sighting)
    boilerplate.finalize()
    assert survey.public() == ["(415) 555-0199"]
    assert survey.usual() == set(map(text_hash, tools_and_system(chats[0])))

    settled = pickle.dumps(boilerplate)
    assert len(settled) < 2000
    boilerplate, messages = pickle.loads(settled), chats[3].messages
    assert boilerplate.shared_prefixes(messages) == (3, 3)
    assert boilerplate.instruction(messages[3]["content"]) == "Translate this: "
    assert boilerplate.requests(messages, 3) == {3: split_words(make.prose(3, 5))}


def test_a_lone_surrogate_can_be_hashed(make):
    messages = make.chat("Hi \ud83d", "Ok.", "So: \ud83d")["messages"]
    assert len(collect_requests([messages]).steps) == 2
