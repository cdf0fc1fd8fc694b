import pytest
from support import write_jsonl

from stemloop.envs.env import make_trace
from stemloop.envs.loading import read_tasks
from stemloop.envs.mcq.answers import parse_choice
from stemloop.envs.mcq.env import Mcq
from stemloop.errors import InputError
from stemloop.rollout.metrics import best_constant
from stemloop.rollout.scorer import Scorer

OPTIONS = {"A": "Iron", "B": "Vitamin D", "C": "Both A and B", "D": "E. coli"}


@pytest.mark.parametrize(
    "reply",
    [
        "C",
        "c",
        "C.",
        "**C.**",
        "**C**",
        "(c) Both A and B",
        "C. Both A and B",
        "C) Both A and B",
        "Final Answer: C",
        "final answer: c",
        "**Final Answer:** C",
        "Final answer:\n\n**C. Both A and B**",
        "The answer is C.",
        "The correct answer is (C).",
        "The correct answer is option C, since both are needed.",
        "Answer: C. A lack of either causes it.",
        "Option C is correct.",
        "C is the correct answer.",
        "I would pick **C** here.",
        "So \\boxed{C}",
        "$\\boxed{\\text{C}}$",
        "A patient like this needs both.\nAnswer: C",
        "A. Iron is not enough.\nB. Nor is this.\nThe answer is C",
        "At first the answer is A. No. Final Answer: C",
        "<answer>C</answer>",
        "<answer> c </answer>",
        "<answer>\n**C.** Both A and B\n</answer>",
        "<answer>Final Answer: C</answer>",
        "<answer>Option C</answer>",
        "<answer>Both A and B</answer>",
        "<answer>C",
        "<answer>C</answer><answer>C</answer>",
        "<answer></answer> Final Answer: C",
        "<answer>see below</answer>\n(c) Both A and B",
        "<think>The answer is A or B.</think><answer>C</answer>",
        "<think>Say <answer>A</answer>? No.</think><answer>C</answer>",
        "<think>A is wrong.</think>\nC. Both A and B",
        "<think>maybe <answer>A</answer>, no</think>So the answer is C",
        "<answer>C.Both</answer>",
        "<answer>C-Both</answer>",
        "C is the answer",
        "I choose C",
        "(A) is wrong, so (C).",
        "Answer: C, option A is wrong",
    ],
)
def test_the_letter_is_found(reply):
    assert parse_choice(reply, OPTIONS) == "C"


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("The answer is A", "A"),
        ("The answer is A because it is a metal.", "A"),
        ("<answer>A</answer>", "A"),
        ("The answer is A since it is a metal.", "A"),
        ("Final Answer: A iron", "A"),
        ("<answer>A iron</answer>", "A"),
        ("Vitamin D is the answer, so (B).", "B"),
        ("<answer>E. coli</answer>", "D"),
        ("<answer>A Iron</answer>", "A"),
        ("Answer: B. Vitamin D", "B"),
        ("<answer>B. Vitamin D. It helps.</answer>", "B"),
        ("Answer: B, not C", "B"),
        ("<answer>D. E. coli</answer>", "D"),
    ],
)
def test_letters_in_the_text_around_it_do_not_confuse(reply, letter):
    assert parse_choice(reply, OPTIONS) == letter


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "A patient has a cough.",
        "The answer is a virus.",
        "The answer is Calcium.",
        "I do not know, e.g. it may be B12.",
        "<answer>X</answer>",
        "<answer>E</answer>",
        "<answer>A or C</answer>",
        "<answer>C or A</answer>",
        "<answer>c or d</answer>",
        "<answer>C, D</answer>",
        "<answer>C/D</answer>",
        "<answer>C and D</answer>",
        "<answer>A B C D</answer>",
        "<answer>ABCD</answer>",
        "<answer>Option A, Option C</answer>",
        "Answer: Option A and Option C",
        "<answer>[A][B]</answer>",
        "<answer>A - B</answer>",
        "<answer>A (B)</answer>",
        "<answer>A, but it could be C</answer>",
        "<answer>A. Iron and C</answer>",
        "Answer: A\nor B",
        "The answer is not (A).",
        "(A) is wrong.",
        "<answer>C\nD</answer>",
        "<answer>(A) (C)</answer>",
        "<answer>A. Iron B. Vitamin D</answer>",
        "<answer>C (or maybe D)</answer>",
        "<answer>C</answer><answer>D</answer>",
        "<answer>C</answer> or <answer>D</answer>",
        "<answer>C</answer> Final Answer: D",
        "Final Answer: C or D",
        "Final Answer: **C** or **D**",
        "Final Answer: C, or possibly D",
        "The answer is A. Iron or B. Vitamin D",
        "The answer is C. The answer is D.",
        "A. Iron\nB. Vitamin D\nC. Both A and B\nD. E. coli",
        "<think>The answer is C, I suppose",
        "<think>So, final answer: C</think>",
        "<think>maybe <answer>C</answer>, or",
    ],
)
def test_a_hedge_or_no_choice_is_no_letter(reply):
    assert parse_choice(reply, OPTIONS) is None


def med(cop):
    return {"question": "Which?", "opa": "w", "opb": "x", "opc": "y", "opd": "z", "cop": cop}


def letters(tmp_path, rows, **options):
    tasks = read_tasks(Mcq(**options), write_jsonl(tmp_path / "q.jsonl", rows))
    return "".join(task.info["letter"] for task in tasks)


@pytest.mark.parametrize(
    ("reply", "reward", "passed"),
    [
        ("<think>so</think><answer>C</answer>", 1.0, True),
        ("\n <think>\nso\n</think>\n\n<answer>\n C\n</answer> \n", 1.0, True),
        ("Final Answer: C", 0.8, True),
        ("<answer>C</answer>", 0.8, True),
        ("<think>so</think><answer>C</answer> and more", 0.8, True),
        ("<think>so</think><answer>A</answer>", 0.2, False),
        ("<think>so</think><answer> </answer>", 0.0, False),
        ("<think>so</think><answer>A</answer><answer>C</answer>", 0.0, False),
    ],
)
def test_rewards(tmp_path, reply, reward, passed):
    (task,) = read_tasks(Mcq(), write_jsonl(tmp_path / "q.jsonl", [med("C")]))
    (trace,) = Scorer(Mcq()).score(
        [(task, make_trace(task, {"role": "assistant", "content": reply}))]
    )
    assert (trace.reward, trace.passed) == (pytest.approx(reward), passed)


@pytest.mark.parametrize("labels", [[1, 3, 4], [0, 2, 3], ["a", "C", "d"], ["1", "3.0", " 4 "]])
def test_the_numbering_of_answers_is_detected(tmp_path, labels):
    assert letters(tmp_path, map(med, labels)) == "ACD"


def test_a_numbering_that_the_data_cannot_tell_is_asked_for(tmp_path):
    rows = [med(1), med(3)]
    with pytest.raises(InputError, match=r"answer_base=0 .*answer_base=1"):
        letters(tmp_path, rows)
    assert [letters(tmp_path, rows, answer_base=base) for base in (0, 1)] == ["BD", "AC"]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 4], {}, "line 1.*line 2"),
        ([4, -1], {}, "line 2: the answer -1"),
        ([4, None], {}, "line 2: no answer"),
        ([1, 4], {"answer_base": 0}, "line 2: the answer '4'"),
    ],
)
def test_bad_labels_name_their_line(tmp_path, labels, options, message):
    with pytest.raises(InputError, match=message):
        letters(tmp_path, map(med, labels), **options)


def test_other_shapes_of_row(tmp_path):
    problem = "Which?\nA. red\nB. green\nC. blue"
    rows = [
        {"problem": problem, "solution": "<think>A is not it</think><answer>B</answer>"},
        {"problem": problem, "solution": "C"},
        {"question": "Which?", "choices": ["red", "green"], "answer": 0},
        {"question": "Which?", "choices": ["red", "green"], "answer": "green"},
        {"question": "Which?", "choices": {"text": list("vwxyz")}, "answerKey": "E"},
        {"question": "Which?", "A": "x", "B": "y", "C": None, "answer": "B"},
        {
            "question": "Which?",
            "choices": [{"label": k, "text": k * 2} for k in "BA"],
            "answer": "BB",
        },
        {"question": "Which?", "choices": ["x", "y", "B. cereus"], "answer": "B. Cereus"},
    ]
    assert letters(tmp_path, rows) == "BCABEBBC"


def test_numeric_options_are_not_taken_for_positions(tmp_path):
    row = {"question": "1+1?", "choices": ["2", "3", "9"]}
    assert letters(tmp_path, [row | {"answer": "2"}, row | {"answer": "9"}]) == "AC"
    with pytest.raises(InputError, match="answer_base=text"):
        letters(tmp_path, [row | {"answer": "2"}])


def test_medmcqa(public):
    tasks = read_tasks(Mcq(), str(public / "medmcqa/validation.jsonl"))
    assert len(tasks) == 600
    assert best_constant(Mcq(), tasks)["pass_rate"] == pytest.approx(0.347, abs=5e-4)
    for task in tasks:
        options = task.info["options"]
        for letter, text in options.items():
            for form in ("<answer>{}. {}</answer>", "Final Answer: {}. {}", "({}) {}"):
                assert parse_choice(form.format(letter, text), options) == letter, text


def test_an_answer_that_is_a_letter_and_another_options_text(tmp_path):
    row = {"question": "Which group?", "choices": ["O", "A", "B", "AB"], "answer": "A"}
    assert letters(tmp_path, [row, row | {"answer": "AB"}]) == "BD"
    assert letters(tmp_path, [row, row | {"answer": "D"}]) == "AD"
    with pytest.raises(InputError, match="answer_base=letter"):
        letters(tmp_path, [row])


def test_a_question_without_options_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1: no options"):
        letters(tmp_path, [{"question": "Which?", "choises": ["x", "y"], "answer": "B"}])


def test_an_option_after_a_gap_is_not_lost(tmp_path):
    with pytest.raises(InputError, match="line 1: there is an option d, but no c"):
        letters(tmp_path, [{"question": "Which?", "A": "x", "B": "y", "D": "z", "answer": "B"}])


def test_verls_rows_and_an_answer_in_a_list(tmp_path):
    question = {"question": "Which?", "choices": ["['x', 'y']", "z"]}
    labels = [{"reward_model": {"ground_truth": "B"}}, {"answer": ["B"]}, {"answer": "['x', 'y']"}]
    file = write_jsonl(tmp_path / "q.jsonl", [question | label for label in labels])
    assert [task.info["letter"] for task in read_tasks(Mcq(), file)] == ["B", "B", "A"]
