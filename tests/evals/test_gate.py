import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
from scipy.stats import binom
from support import ROOT, write_jsonl
from typer.testing import CliRunner

import stemloop as sl
from stemloop.cli.main import app
from stemloop.evals.paired_test import estimate_more_tasks, permutation_interval
from stemloop.utils.stats import confidence_interval

SIMULATION = runpy.run_path(str(ROOT / "benchmarks/evals/gate.py"))
KNOWN = {"data": {"name": "d", "sha256": "d1"}, "grader": {"name": "g", "sha256": "g1"}}


@pytest.fixture
def folder(tmp_path):
    def make(name, rewards, summary=None, fields=lambda i: {}):
        (path := tmp_path / name).mkdir(parents=True, exist_ok=True)
        pairs = rewards.items() if isinstance(rewards, dict) else enumerate(rewards)
        rows = [{"task_id": i, "reward": reward, **fields(i)} for i, reward in pairs]
        write_jsonl(path / "traces.jsonl", rows)
        if summary:
            (path / "summary.json").write_text(json.dumps({"format": 1, "kind": "eval", **summary}))
        return str(path)

    return make


@pytest.fixture
def gate(folder):
    def run(new, old, fields=lambda i: {}, **options):
        sides = {"candidate": folder("new", new, None, fields)}
        return sl.gate(**sides, baseline=folder("old", old, None, fields), **options)

    return run


def false_passes(kind, count, trials):
    rng = np.random.default_rng([SIMULATION["KINDS"].index(kind), count])
    draws = (SIMULATION["differences"](rng, kind, count, 0) for _ in range(trials))
    return sum(SIMULATION["passes"](*draw) for draw in draws)


@pytest.mark.parametrize("kind", [k for k in SIMULATION["KINDS"] if k != "rare collapse"])
@pytest.mark.parametrize("count", SIMULATION["CLUSTERS"])
def test_equal_models_pass_no_more_often_than_promised(kind, count):
    """A gate that keeps the promise exceeds this bound, 3.7% at 2.5%, on one seed in 1,000."""
    promised, trials = 1 / 32 if count == 5 else 0.025, 2000
    assert false_passes(kind, count, trials) <= binom.ppf(0.999, trials, promised)


@pytest.mark.parametrize("count", [5, 6, 7, 8, 9])
def test_the_promise_holds_exactly_over_all_swaps_of_the_hardest_case(count):
    """Between equal models every swap of clusters is as likely, so this needs no sampling."""
    values, cluster = SIMULATION["differences"](np.random.default_rng(0), "rare collapse", count, 0)
    swaps = 1 - 2 * (np.arange(2**count)[:, None] >> np.arange(count) & 1)
    rate = np.mean([SIMULATION["passes"](values * signs[cluster], cluster) for signs in swaps])
    assert 0 < rate <= (1 / 32 if count == 5 else 0.025)


@pytest.mark.parametrize("count", SIMULATION["CLUSTERS"])
def test_a_rare_collapse_passes_as_often_as_the_benchmark_reports(count):
    """The means are equal but the models are not, so the 2.5% does not hold."""
    reported, trials = {3: 0, 5: 0.097, 8: 0.106, 12: 0.128, 17: 0.115, 60: 0.089}[count], 1000
    low, high = binom.interval(0.998, trials, reported)
    assert low <= false_passes("rare collapse", count, trials) <= high


def test_the_interval_holds_the_values_that_swapping_clusters_accepts():
    rng = np.random.default_rng(0)
    values, cluster = SIMULATION["differences"](rng, "skewed", 9, 0.2)
    signs = 1 - 2 * (np.arange(2**9)[:, None] >> np.arange(9) & 1)

    def p_value(shift, side):
        sums = side * np.bincount(cluster, values - shift)
        return np.mean(signs @ sums >= sums.sum() - 1e-12)

    for end, side in zip(permutation_interval(values, cluster.tolist()), (1, -1), strict=True):
        assert p_value(end - side * 1e-6, side) <= 0.025 < p_value(end + side * 1e-6, side)


def test_very_many_clusters_give_the_usual_interval():
    values = np.random.default_rng(0).normal(0, 1, 10_000)
    low, high = permutation_interval(values, range(10_000))
    assert low < values.mean() < high and high - low == pytest.approx(3.92 / 100, rel=0.1)


def test_more_tasks_settle_it_about_four_times_in_five():
    rng, settled = np.random.default_rng(0), []
    while len(settled) < 150:
        values, cluster = SIMULATION["differences"](rng, "0/1", 17, 0.1)
        if values.mean() < 0.07 or SIMULATION["passes"](values, cluster):
            continue
        total = len(values) + estimate_more_tasks(values, cluster.tolist(), 0, 1)
        drawn = [values[cluster == c] for c in rng.integers(0, 17, round(17 * total / len(values)))]
        again = np.repeat(np.arange(len(drawn)), list(map(len, drawn)))
        settled.append(SIMULATION["passes"](np.concatenate(drawn), again))
    assert 0.7 <= np.mean(settled) <= 0.92


def test_an_interval_of_a_mean_respects_clusters():
    assert confidence_interval([1, 0], "aa") is None
    assert confidence_interval([1] * 20, range(20)) == pytest.approx((0.839, 1), abs=1e-3)
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        cluster = np.repeat(np.arange(8), rng.integers(1, 20, 8))
        values = rng.random(len(cluster)) < rng.beta(0.3, 0.7, 8)[cluster]
        low, high = confidence_interval(values.tolist(), cluster.tolist())
        covered.append(low <= 0.3 <= high)
    assert 0.93 <= np.mean(covered) < 1


@pytest.mark.parametrize(
    ("new", "old", "verdict", "code"),
    [
        ([1] * 12, [0, 0, 1] * 4, "pass", 0),
        ([0, 0, 1] * 4, [1] * 12, "fail", 3),
        ([0, 1] * 6, [0, 1] * 6, "inconclusive", 4),
        ([1] * 4, [0] * 4, "inconclusive", 4),
    ],
)
def test_verdicts_and_exit_codes(folder, tmp_path, new, old, verdict, code):
    line = ["gate", "--candidate", folder("new", new), "--baseline", folder("old", old)]
    assert CliRunner().invoke(app, line).stdout.startswith(verdict.upper())
    result = CliRunner().invoke(app, [*line, "--json"])
    found = json.loads(result.stdout)
    assert (found["verdict"], result.exit_code) == (verdict, code)
    assert found == json.loads((tmp_path / "new/gate.json").read_text())
    low, high = found["interval"]
    assert (low > 0, high < 0) == (verdict == "pass", verdict == "fail")
    assert found["difference"] == pytest.approx(np.mean(new) - np.mean(old))
    assert found["better"] - len(found["worse"]) == sum(new) - sum(old)


def test_paraphrases_count_once(gate):
    new, old = [1] * 20 + [0] * 80, [0] * 100
    assert gate(new, old)["verdict"] == "pass"
    found = gate(new, old, lambda i: {"cluster": i // 10})
    assert (found["verdict"], found["n"], found["clusters"]) == ("inconclusive", 100, 10)
    assert found["more_tasks"] >= 200


def test_minimum_gain_floor_and_metric(gate):
    new, old = [0.6] * 20, [0.4] * 20
    assert gate(new, old, min_gain=0.1, floor=0.6)["verdict"] == "pass"
    assert gate(new, old, min_gain=0.3)["verdict"] == "fail"
    assert gate(new, old, floor=0.7)["verdict"] == "fail"
    assert gate(new, old, metric="pass_rate")["verdict"] == "inconclusive"


def test_a_loss_is_ruled_out_only_by_enough_tasks(gate):
    few = gate([1] * 20, [1] * 20, min_gain=-0.05)
    assert few["verdict"] == "inconclusive"
    enough = [1] * (20 + few["more_tasks"])
    assert len(enough) < 100 and gate(enough, enough, min_gain=-0.05)["verdict"] == "pass"


def test_protected_slices(gate):
    def hard(count):
        return lambda i: {"meta": {"slices": {"difficulty": "hard" if i < count else "easy"}}}

    new, old = [0] * 6 + [1] * 40, [1] * 6 + [0] * 40
    assert gate(new, old, hard(6), protect="difficulty=easy")["verdict"] == "pass"
    found = gate(new, old, hard(6), protect=["difficulty"])
    assert found["verdict"] == "fail" and "difficulty=hard fell" in found["reasons"][0]
    assert gate(new, old, hard(10), protect=["difficulty"])["verdict"] == "inconclusive"
    assert gate(new, old, hard(10), protect=["difficulty"], max_drop=0.2)["verdict"] == "pass"
    for rule in ("dificulty", "difficulty=hrad"):
        with pytest.raises(sl.InputError, match="did you mean"):
            gate(new, old, hard(6), protect=[rule])


def test_errors_never_help_the_candidate(gate):
    rng = np.random.default_rng(0)
    for low, high in [(0, 1), (-5, -1), (-2, 7)] * 8:
        sides = [[low, high, *rng.uniform(low, high, 10).tolist()] for _ in "ab"]
        whole = gate(*sides)
        broken = [
            side[:2] + [None if rng.random() < 0.2 else x for x in side[2:]] for side in sides
        ]
        found = gate(*broken)
        assert found["difference"] <= whole["difference"]
        assert found["interval"][0] <= whole["interval"][0]
    assert gate([None] * 12, [-1] * 6 + [-2] * 6)["verdict"] == "fail"
    assert gate([0.5] * 12, [None] * 10 + [0.4] * 2)["verdict"] == "inconclusive"


def test_an_error_status_overrules_a_reward(folder):
    new = folder("new", [1] * 9, None, lambda i: {"status": "error", "passed": True})
    found = sl.gate(candidate=new, baseline=folder("old", [0] * 9), metric="pass_rate")
    assert found["difference"] == 0


def test_prompts_dropped_as_too_long_help_neither_model(folder):
    short = folder("short", [0.6] * 8, KNOWN | {"too_long": 12})
    full = folder("full", [0.5] * 20, KNOWN)
    assert sl.gate(candidate=short, baseline=full)["verdict"] == "fail"
    assert sl.gate(candidate=full, baseline=short)["verdict"] == "inconclusive"
    also = folder("also", [0.5] * 8, KNOWN | {"too_long": 12})
    assert sl.gate(candidate=short, baseline=also)["verdict"] == "pass"
    assert sl.gate(candidate=short, baseline=also, floor=0.5)["verdict"] == "fail"


@pytest.mark.parametrize(
    ("rewards", "summary", "message"),
    [
        ([1] * 8, None, "lacks 1, such as '8'"),
        ([1] * 9, {"data": {"sha256": "d2"}}, "different tasks"),
        ([1] * 9, {"grader": {"name": "g", "sha256": "g2"}}, "code or options of g changed"),
        ([1] * 9, {"config": {"env": "mcq", "rewards": {"format": 0}}}, "different graders"),
        ([1] * 9, {"n": 10}, "describes 10 episodes"),
        ([1] * 9, {"incomplete": True}, "unfinished"),
        ([1] * 9, {"format": 2}, "newer Stemloop"),
        ([1] * 8 + ["high"], None, "line 9: reward can't be 'high'"),
    ],
)
def test_refusals(folder, tmp_path, rewards, summary, message):
    old = folder("old", [0] * 9, KNOWN | {"config": {"env": "mcq", "rewards": {}}})
    with pytest.raises(sl.InputError, match=message):
        sl.gate(candidate=folder("new", rewards, summary), baseline=old)
    assert not (tmp_path / "new/gate.json").exists()


def test_a_released_evaluation_is_compared_by_its_options(folder):
    config = {"config": {"env": "mcq", "env_args": {}, "rewards": {}}}
    model = {"name": "m", "sha256": "abc"}
    new = folder("new", [1] * 9, KNOWN | config | {"model": model})
    found = sl.gate(
        candidate=new, baseline=folder("old", [0] * 9, {"data": KNOWN["data"]} | config)
    )
    assert (found["verdict"], found["candidate"]["model"]) == ("pass", model)


def test_a_leaderboard_keeps_tasks_and_graders_apart(folder, tmp_path):
    folder("all/fair", [0.6] * 4, KNOWN)
    folder("all/deep/good", [0.9] * 4, KNOWN)
    folder("all/flaky", [1, None, None, None], KNOWN)
    folder("all/lenient", [1] * 4, KNOWN | {"grader": {"name": "g", "sha256": "g2"}})
    folder("all/easier", [1] * 4, KNOWN | {"data": {"name": "d", "sha256": "d2"}})
    folder("all/cut", [1] * 4, {"incomplete": True})
    found = sl.leaderboard(tmp_path / "all", tmp_path / "all/fair")
    names = [[row["path"].rpartition("/")[2] for row in b["rows"]] for b in found["boards"]]
    assert names == [["good", "fair", "flaky"], ["easier"], ["lenient"]]
    assert "unfinished" in found["skipped"][0]["reason"]


def test_neither_command_imports_torch(folder, tmp_path):
    new, old = folder("new", [1] * 9), folder("old", [0] * 9)
    script = f"""import sys; from stemloop.cli.main import app
app(["gate", "--candidate", {new!r}, "--baseline", {old!r}], standalone_mode=False)
app(["leaderboard", {str(tmp_path)!r}], standalone_mode=False)
assert not {{"torch", "transformers"}} & set(sys.modules)"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "PASS" in done.stdout and "pass rate" in done.stdout


def test_a_candidate_that_never_answered_does_not_pass_as_no_worse(gate):
    verdict = gate([None] * 40, [0] * 40, min_gain=-0.1)
    assert verdict["verdict"] == "fail" and "every episode" in verdict["reasons"][0]


def test_an_error_in_a_hand_made_row_is_never_read_as_a_low_score(folder):
    new = folder("new", [1] * 20)
    for fields, cause in [
        ({"error": "timeout"}, "every episode in .* errored"),
        ({"status": "failed"}, "line 1: status 'failed'"),
    ]:
        old = folder("old", [0] * 20, fields=lambda i, own=fields: own)
        with pytest.raises(sl.InputError, match=cause):
            sl.gate(candidate=new, baseline=old)
