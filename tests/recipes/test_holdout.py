import pytest
from support import read_jsonl, write_jsonl

import stemloop as sl
from stemloop.envs.holdout import drop_held_out, split_holdout
from stemloop.errors import InputError
from stemloop.formats.sft_data import read_sft_data
from stemloop.records import Task


def task(number, text, cluster=None, **info):
    return Task(str(number), [{"role": "user", "content": text}], info=info, cluster=cluster)


def asked(tasks):
    return {" ".join(t.messages[0]["content"].lower().split()) for t in tasks}


def conversations(tmp_path, chats):
    roles = ("user", "assistant")
    rows = [
        {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(chat)]}
        for chat in chats
    ]
    return read_sft_data(write_jsonl(tmp_path / "chats.jsonl", rows), last_only=False)[0]


def test_different_prompts_split_as_the_first_release_split_them():
    _, held = split_holdout([task(i, f"Q{i}") for i in range(20)], 0.25)
    assert [t.id for t in held] == ["6", "7", "8", "13", "19"]


def test_a_repeated_prompt_stays_on_one_side():
    tasks = [task(i, ("Say %d", "say  %d\n")[i // 50] % (i % 10), at=i) for i in range(100)]
    train, held = split_holdout(tasks, 0.1)
    assert len(held) == 10 and asked(train).isdisjoint(asked(held))


def test_a_prompt_links_the_clusters_that_share_it():
    tasks = [
        task(f"{i}-{j}", f"Q{i // 2}" if j else f"R{i}", f"c{i}") for i in range(20) for j in (0, 1)
    ]
    train, held = split_holdout(tasks, 0.5)
    assert len(held) == 20 and asked(train).isdisjoint(asked(held))
    assert {t.cluster for t in train}.isdisjoint(t.cluster for t in held)


@pytest.mark.parametrize("share", [0.01, 0.1, 0.3])
def test_a_very_common_prompt_does_not_swell_the_held_out_set(share):
    tasks = [task(i, "Hi" if i < 60 else f"Q{i}") for i in range(100)]
    assert len(split_holdout(tasks, share)[1]) == round(100 * share)


def test_tasks_that_differ_only_in_hidden_fields_are_not_repeats():
    one = [task(i, "Guess my number.", secret=i) for i in range(10)]
    two = [task(i, f"Guess my {i % 2}.", secret=i) for i in range(10)]
    none = [Task(str(i), []) for i in range(10)]
    assert len(split_holdout(one, 0.2)[1]) == len(split_holdout(none, 0.2)[1]) == 2
    assert len(split_holdout(two, 0.2, by_fields=True)[1]) == 2
    assert drop_held_out(one[:6], one[5:]) == one[:5]
    assert drop_held_out(none, none) == none


def test_one_prompt_cannot_be_split():
    with pytest.raises(InputError, match="1 different conversations leaves none"):
        split_holdout([task(i, "Hi") for i in range(10)], 0.1)


def test_sft_keeps_other_answers_and_continuations_with_their_prompt(tmp_path):
    chats = [[f"Q{i % 10}", f"A{i}", *(["More?", "No."] if i < 10 else [])] for i in range(30)]
    train, held = split_holdout(conversations(tmp_path, chats), 0.2)
    assert len(held) == 6 and asked(train).isdisjoint(asked(held))


def test_a_shared_greeting_does_not_make_conversations_the_same(tmp_path):
    chats = [["Hi", "Hello", f"Q{i}", "A"] for i in range(10)]
    assert len(split_holdout(conversations(tmp_path, chats), 0.2)[1]) == 2


def test_held_out_prompts_are_taken_out_of_training(tmp_path):
    train = [task(i, f"Q{i}") for i in range(4)]
    assert drop_held_out(train, [task(0, "q2 "), task(1, "Q9")]) == [*train[:2], train[3]]
    with pytest.raises(InputError, match="every prompt in data is also in eval_data"):
        drop_held_out(train, train)
    short, long, other = conversations(tmp_path, [["Q", "A"], ["Q", "B", "R", "C"], ["S", "A"]])
    assert drop_held_out([short, other], [long]) == [other]
    assert drop_held_out([long, other], [short]) == [other]


def test_grpo_does_not_train_on_a_held_out_prompt(job):
    write_jsonl(job["eval_data"], [{"prompt": "say 0"}, {"prompt": "new"}])
    run = sl.grpo(**job | {"steps": 4})
    files = run.path.glob("rollouts/train-*")
    trained = {row["messages"][0]["content"] for file in files for row in read_jsonl(file)}
    assert trained == {f"say {i}" for i in range(1, 8)}
