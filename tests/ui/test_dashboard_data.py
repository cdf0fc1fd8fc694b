"""What the dashboard reads, and what it makes of it."""

import json
import random
import shutil
from statistics import fmean

import pytest
from support import read_jsonl, write_jsonl

import stemloop as sl
from stemloop.recipes.loop_state import LoopState
from stemloop.runs.outputs import locked
from stemloop.ui.curves import Point, build_panels
from stemloop.ui.dashboard import charts, templating
from stemloop.ui.dashboard.reply_tree import build_tree, split_into_pieces
from stemloop.ui.readers import folders, rollouts, run_status, task_labels
from stemloop.ui.readers.rollouts import Filter


def said(text, reward=None, **fields):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": text}]
    return {"messages": messages, "reward": reward, **fields}


def trace(text, reward=None):
    return rollouts.parse_trace(said(text, reward))


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(task_labels, "WAIT_SECONDS", 60)


@pytest.fixture
def run(job):
    return sl.grpo(**job | {"out": job["out"].parent / "runs" / "a" / "b"}).path


@pytest.mark.parametrize("lock_list", [True, False])
def test_a_run_is_seen_running_finished_stopped_and_damaged(job, monkeypatch, lock_list):
    if not lock_list:
        monkeypatch.setattr(run_status, "LOCKS", job["out"] / "none")
    seen = []
    run = sl.grpo(**job, on_step=lambda _: seen.append(run_status.read_status(job["out"]))).path
    assert [(s.state, s.step, s.steps) for s in seen] == [("running", 1, 2), ("running", 2, 2)]
    assert seen[0].seconds_left > 0
    assert (run_status.read_status(run).state, run_status.read_status(run).notes) == (
        "finished",
        [],
    )

    def crash(row):
        raise RuntimeError

    with pytest.raises(RuntimeError):  # model/ is still that of step 2
        sl.grpo(**job | {"steps": 5}, on_step=crash)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('[]\n{"step": 4, "pha')
    found = run_status.read_status(run)
    assert (found.state, found.step, found.steps) == ("stopped", 3, 5)
    assert "after step 3" in found.notes[0] and "half written" in found.notes[1]
    assert found.notes[2].endswith(f"left out: {len(found.metrics) + 1}.")
    with locked(run):
        assert not any("half written" in note for note in run_status.read_status(run).notes)
    manifests = {'{"format": 2, "kind": "grpo"}': "newer", '{"form': "damaged"}
    for text, note in (manifests | {'{"format": "x", "kind": "grpo"}': "damaged"}).items():
        (run / "manifest.json").write_text(text)
        assert folders.scan(run)["run"] == [run] and note in run_status.read_status(run).notes[0]


def test_a_loops_stages(tmp_path):
    def crash(folder):
        assert run_status.read_stages(tmp_path) == {"curate": "done", "sft": "running"}
        raise RuntimeError

    with locked(tmp_path), pytest.raises(RuntimeError):
        (stages := LoopState(tmp_path)).run("curate", "key", lambda folder: {"kept": 1})
        stages.run("sft", "key", crash)
    assert folders.scan(tmp_path)["loop"] == [tmp_path]
    assert run_status.read_stages(tmp_path) == {"curate": "done", "sft": "stopped"}


def test_scanning_finds_ours_at_depth_and_survives_a_cycle(run, tmp_path, monkeypatch):
    root = tmp_path / "runs"
    (root / "cycle").symlink_to(root)
    (root / "theirs").mkdir()
    (root / "theirs" / "manifest.json").write_text('{"name": "an app"}')
    (root / "theirs" / "summary.json").write_text("[1")
    write_jsonl(root / "log.jsonl", [said("x")])
    found = folders.scan(root)
    assert found.folders == {"run": [run]} and found.traces == [root / "log.jsonl"]
    assert found.is_complete and found.name(run) == "a/b"
    assert folders.scan(root / "missing").folders == {}
    monkeypatch.setattr(folders, "MAX_FOLDERS", 2)
    assert not folders.scan(root).is_complete


def test_a_step_agrees_with_its_file_and_a_task_is_found_in_every_step(run):
    rows = read_jsonl(file := rollouts.list_steps(run, "train")[2])
    part = rollouts.read_page(file)
    assert [len(group.rollouts) for group in part.groups] == [4, 4]
    assert [(r.trace.reward, r.advantage, r.tokens) for r in part.rollouts] == [
        (row["reward"], row["meta"]["advantage"], len(row["turns"][0]["tokens"])) for row in rows
    ]
    for phase in ("train", "eval"):
        files = rollouts.list_steps(run, phase)
        ids = {step: {row["task_id"] for row in read_jsonl(f)} for step, f in files.items()}
        for task in set().union(*ids.values()):
            expected = [step for step in ids if task in ids[step]]
            assert list(rollouts.steps_with_task(run, phase, task)) == expected
    assert rollouts.read_page(file) is part
    shutil.copy(rollouts.list_steps(run, "eval")[0], file)  # as after a resume
    assert len(rollouts.read_page(file).rollouts) == 3


def test_only_conversations_are_read_from_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-0123456789")
    broken = said("")
    broken["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": "{oops"}}]
    rows = [said("use sk-0123456789 \ud83d"), {"private": 1}, {"messages": ["private"]}, broken]
    text = "".join(json.dumps(row) + "\r\n" for row in rows) + '{"messages": [{"ro'
    (file := tmp_path / "log.jsonl").write_text(text, "utf-16")
    part = rollouts.read_page(file)
    assert part.skipped == [2, 3, 5] and "private" not in repr(part)
    assert part.rollouts[0].trace.reply == "use (hidden) \ufffd"
    assert "{oops" in part.rollouts[1].trace.reply
    shutil.copy(file, tmp_path / "notes.txt")
    write_jsonl(tmp_path / "new.jsonl", [said("x", trace_format=2)])
    for name, why in (("notes.txt", "no such"), ("no.jsonl", "no such"), ("new.jsonl", "newer")):
        with pytest.raises(sl.InputError, match=why):
            rollouts.read_page(tmp_path / name)


def test_a_long_file_comes_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(rollouts, "PAGE_ROWS", 2)
    write_jsonl(file := tmp_path / "a.jsonl", [said(str(i), task_id=i) for i in range(4)])
    parts = [rollouts.read_page(file, at) for at in range(2)]
    assert [([g.key for g in p.groups], p.has_more) for p in parts] == [
        (["0", "1"], True),
        (["2", "3"], False),
    ]
    assert rollouts.find_group(file, "3").rollouts[0].row == 4


@pytest.mark.parametrize(
    ("wanted", "kept"),
    [
        (Filter(), "0123"),
        (Filter(low=0.5), "01"),
        (Filter(high=0.5), "12"),
        (Filter(statuses=["masked", "cut off"]), "23"),
        (Filter(text="RED"), "02"),
        (Filter(slices=[("level", "0"), ("level", "1")]), "01"),
        (Filter(slices=[("level", "0"), ("other", "x")]), ""),
        (Filter(text="red", high=0.9), "2"),
    ],
)
def test_filters(wanted, kept):
    rows = [said("Red", 1, passed=True), said("blue", 0.5), said("red", 0, status="truncated")]
    found = [rollouts.Rollout(rollouts.parse_trace(r)) for r in [*rows, said("", status="error")]]
    allowed = [str(i) for i, r in enumerate(found) if wanted.allows(r, {"level": str(i)})]
    assert "".join(allowed) == kept


def test_an_episode_whose_reward_raised_is_told_from_a_wrong_or_a_masked_one(tmp_path):
    sampled = {"turns": [{"tokens": [1]}], "scores": {}, "meta": {"error": "ValueError: <b>"}}
    rows = [said("a", 0, status="failed", **sampled), said("b", status="error", **sampled)]
    write_jsonl(file := tmp_path / "t.jsonl", [*rows, said("c", 0.5, scores={"own": 0.5})])
    found = rollouts.read_page(file).rollouts
    assert [(r.status, r.trace.reward) for r in found] == [
        ("failed", 0),
        ("masked", None),
        ("not passed", 0.5),
    ]
    shown = templating.render("chat.reply", found[0], task_labels.Label(), found[0].trace)
    assert "ValueError: &lt;b&gt;" in shown
    (panel,) = build_panels([{"step": 1, "phase": "train", "failed": 0.25, "errors": 0.5}])
    assert {c.name: c.points[0].value for c in panel.curves} == {"failed": 0.25, "masked": 0.5}


def test_a_verdict_shows_its_pass_rates_and_notes_if_it_has_them():
    model = {"name": "m", "sha256": "a" * 64}
    old = {"verdict": "fail", "metric": "reward", "difference": 0.1, "interval": [0, 0.2], "n": 9}
    old |= {"better": 1, "worse": [], "reasons": ["why", "<i>Noted."], "slices": []}
    old |= {"candidate": {"model": model}, "baseline": {"model": model}}
    new = old | {"pass_rate": {"difference": -0.15, "interval": [-0.2, -0.1]}}
    new |= {"notes": ["<i>Noted."], "candidate": {"model": model, "pass_rate": 0.4}}
    new |= {"baseline": {"model": model, "pass_rate": 0.55}}

    def entry_with(gate):
        version = {"version": 1, "sha256": model["sha256"], "created": None}
        version["lineage"] = {"origin": model, "runs": []}
        event = {"version": 1, "verdict": gate, "time": None}
        return {"name": "m", "versions": [version], "aliases": {}, "history": [event]}

    def shown(gate):
        card = templating.render("evals.verdict", gate, "old", "new")
        return card, templating.render("loop.versions", entry_with(gate), str)

    card, lineage = shown(new)
    assert all(text in card for text in ("55.0%", "40.0%", "-15.0%", "-20.0% to -10.0%"))
    assert "pass rate 55% → 40%" in lineage
    assert card.count("&lt;i&gt;Noted.") == lineage.count("&lt;i&gt;Noted.") == 1
    assert "no verdict" in templating.render("loop.versions", entry_with(None), str)
    assert "pass rate" not in "".join(shown(old)) and "Noted." in shown(old)[0]


def test_the_tree_marks_the_fork_that_decides():
    replies = {"Well, say A": 1, "Well, say B": 0, "Well, say A.": 1, "Well, say B!": 0, "So": 0.5}
    root = build_tree([trace(*pair) for pair in replies.items()])
    stem = next(child for child in root.children if child.children)
    assert stem.decisive and not root.decisive and stem.spans == [("text", "Well, say")]
    assert [(b.spans, b.members, b.reward) for b in stem.children] == [
        ([("text", "A")], [0, 2], 1),
        ([("text", "B")], [1, 3], 0),
    ]
    assert not build_tree([trace("a", 1), trace("b", 1), trace("c")]).decisive


@pytest.mark.parametrize("seed", range(10))
def test_each_reply_is_one_path_of_the_tree(seed):
    rng = random.Random(seed)
    texts = ["".join(rng.choices("ab \n.", k=rng.randrange(6))) for _ in range(12)]
    traces, ends = [trace(text, rng.random()) for text in texts], {}

    def walk(branch, path):
        assert branch.reward == pytest.approx(fmean(traces[i].reward for i in branch.members))
        starts = [tuple(child.pieces[:1]) for child in branch.children]
        assert len(set(starts)) == len(starts) != 1
        for child in branch.children:
            walk(child, path + branch.pieces)
        ends.update(dict.fromkeys([] if starts else branch.members, path + branch.pieces))

    walk(build_tree(traces), [])
    assert ends == dict(enumerate(map(split_into_pieces, traces)))
    assert ["".join(text for _, text in ends[i]) for i in range(12)] == texts


def test_expected_tools_and_slices_come_from_the_tasks(tmp_path):
    log = tmp_path / "log.jsonl"
    tasks = sl.tasks(env="retail", count=6, out=tmp_path / "tasks.jsonl", traces=log)
    traces, run = [r.trace for r in rollouts.read_page(log).rollouts], tmp_path / "runs" / "a"
    for config in ({"data": "tasks.jsonl"}, {"seed": 0}):
        known = task_labels.load_labels(run, config | {"env": "retail"}, "train", 6)
        for task, played in zip(tasks, traces, strict=True):
            label = known.of(played)
            assert [call["name"] for call in label.calls] == task.info["expected_tools"]
            assert label.slices["difficulty"] == task.info["difficulty"]
    # Another seed gives the same ids to other tasks.
    assert (
        task_labels.load_labels(run, {"env": "retail", "seed": 1}, "train", 6).of(traces[0]).calls
        is None
    )
    assert "gone.jsonl" in task_labels.load_labels(run, {"data": "gone.jsonl"}, "train", 6).missing
    calls = [[{"name": name} for name in names] for names in ("aab", "ac")]
    assert task_labels.match_calls(*calls) == ([True, False, False], [True, False])


def test_the_users_environment_is_not_run(tmp_path):
    (tmp_path / "env.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    data = write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": "q", "answer": 4}])
    known = task_labels.load_labels(
        tmp_path, {"env": f"{tmp_path}/env.py:env", "data": data}, "train", 0
    )
    assert known.of(rollouts.parse_trace(said("x", task_id=0))).answer == "4"
    assert not (tmp_path / "ran").exists()


def test_results_go_to_their_calls_and_reasoning_is_set_apart():
    calls = [{"id": key, "function": {"name": key, "arguments": {}}} for key in "ab"]
    messages = [{"role": "assistant", "content": "<think>hm</think> ok", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": key, "content": key * 2} for key in "bac"]
    first, stray = templating.to_blocks(messages)
    assert (first.reasoning, first.text, stray.text) == ("hm", "ok", "cc")
    assert [call["result"] for call in first.calls] == ["aa", "bb"]


def test_options_that_differ():
    configs = [
        {"out": "a", "lr": 1, "algo": {"kl": 0, "x": 1}},
        {"out": "b", "algo": {"kl": 2, "x": 1}},
    ]
    assert run_status.diff_options(configs) == {"lr": ["1", None], "algo.kl": ["0", "2"]}


def test_a_long_curve_keeps_its_spike_and_ends():
    points = [Point(step, 9 if step == 4321 else step % 7) for step in range(10_000)]
    thin = charts.downsample(points)
    assert len(thin) <= charts.MAX_POINTS + 2 and {points[i] for i in (0, 4321, -1)} <= set(thin)


def test_overlaid_runs_get_a_chart_for_each_reward_part():
    row = {"step": 1, "phase": "train", "reward": 1, "rewards": dict.fromkeys("abc", 1)}
    sft = [{"step": 1, "phase": "train", "loss": 1}]
    found = charts.overlay_runs(
        {"s": build_panels(sft), "x": build_panels([row]), "y": build_panels([row])}
    )
    assert list(found) == ["Reward", *(f"Reward parts: {name}" for name in "abc"), "Loss"]
    assert charts.colours(found["Reward"], list("sxy")) == dict(
        zip("xy", charts.COLOURS[1:], strict=False)
    )


def test_a_foreign_registry_json_hides_nothing(run, tmp_path):
    root = tmp_path / "runs"
    (root / "registry.json").write_text('{"name": "an app"}')
    assert folders.scan(root).folders == {"run": [run]}
    (root / "ours" / "models").mkdir(parents=True)
    (root / "ours" / "registry.json").write_text('{"format": 1, "ki')
    assert folders.scan(root)["registry"] == [root / "ours"]


def test_a_row_with_wrong_types_is_a_damaged_line(run):
    rows = read_jsonl(run / "metrics.jsonl")
    faults = [{"rewards": 3}, {"reward_interval": 1}, {"reward_interval": [0]}, {"n": "a"}]
    faults += [{"phase": []}, {"best_constant": 1}]
    nulls = dict.fromkeys(rows[1]) | {"step": 3, "phase": "train", "n": 8, "flat_tokens": 9}
    write_jsonl(run / "metrics.jsonl", [*(rows[1] | fault for fault in faults), *rows, nulls])
    found = run_status.read_status(run)
    assert found.metrics == [*rows, nulls] and found.notes[-1].endswith("1, 2, 3, 4, 5, 6.")
    assert [p.title for p in build_panels(found.metrics)] == [p.title for p in build_panels(rows)]


def test_a_run_with_a_teacher_alone_shows_no_reward(job, tiny):
    run = sl.grpo(**job | {"env": None, "teacher": tiny(seed=1)})
    listing = templating.render("runs.listing", {"a": run_status.read_status(run.path)})
    assert f"{run.metrics[-1]['teacher_kl']:.3f}" in listing and "KL to teacher" in listing
    found = rollouts.read_page(run.path / "rollouts/train-000001.jsonl").rollouts
    assert {rollout.trace.reward for rollout in found} == {None}
    assert {rollout.status for rollout in found} <= {"unscored", "cut off"}


def test_an_agents_reply_comes_with_its_own_prompt_and_other_conversations(tmp_path):
    rows = [said(text, 1, task_id="t") for text in ("first", "second")]
    rows[1]["messages"][0]["content"] = "a summary"
    rows[1]["meta"] = {"conversations": [said("<b>aside</b>"), 7]}
    write_jsonl(file := tmp_path / "t.jsonl", rows)
    (group,) = rollouts.read_page(file).groups
    shown, label = group.rollouts[0].trace, task_labels.Label()
    first, second = (templating.render("chat.reply", r, label, shown) for r in group.rollouts)
    assert "a different prompt" not in first and "other conversation" not in first
    assert "a summary" in second and "&lt;b&gt;aside" in second
    assert [Filter(text="aside").allows(r, {}) for r in group.rollouts] == [False, True]


def test_a_runs_model_is_named_by_its_run():
    assert templating.short_name("runs/week-1/grpo/model") == "week-1/grpo"
    assert templating.short_name("someone/model") == "someone/model"
