"""Everything that commit 142eb38 stored still opens whole. `make.py` made the files.

These tests use only public names and the command line, so that they outlive any redesign. If one
fails, fix the product or add a migration: never make the files again with newer code.
"""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
import tinker
from released import project
from released.project import CPU, evaluate, logprobs, read_json, read_rows, task_ids, train

import stemloop as sl

FIGURES = ("n", "tasks", "clusters", "samples", "reward", "rewards", "pass_rate", "truncated")
FIGURES += ("errors", "pass_at_k", "tokens", "latency", "intervals", "slices", "turns", "too_long")


def close(expected):
    """Another processor rounds differently."""
    return pytest.approx(expected, abs=1e-3)


def assert_holds(found, stored, where=""):
    """All that is in `stored` is in `found`, which may have gained fields."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in found, f"{where}.{key} is gone"
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(stored, list):
        assert len(found) == len(stored), where
        for i, pair in enumerate(zip(found, stored, strict=True)):
            assert_holds(*pair, f"{where}[{i}]")
    else:
        assert found == (pytest.approx(stored) if isinstance(stored, float) else stored), where


def only(row, *keys):
    return {key: row[key] for key in keys if key in row}


def command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "stemloop", *arguments], text=True)


# Runs


def changed_options(run):
    """Apart from two defaults that now follow the hardware."""
    keys = [change["key"] for change in read_json(f"{run}/manifest.json")["changes"]]
    return [k for k in keys if k not in ("backend.gpu_kernels", "backend.gradient_checkpointing")]


@pytest.mark.parametrize("name", project.RUNS)
def test_a_run_goes_on_from_its_last_checkpoint(name, recorded):
    run, was = sl.Run(f"runs/{name}"), recorded["runs"][name]
    step, finished = was["step"], name not in project.UNFINISHED_RUNS
    metrics = [row for row in read_rows(run.path / "metrics.jsonl") if row["step"] <= step]
    rollouts = {path: read_rows(path) for path in run.path.glob("rollouts/*")}
    checkpoint = shutil.copytree(run.path / f"checkpoints/step-{step:06}", "checkpoint")
    assert (run.best and run.best.name) == was["best"]

    trained = []
    if finished:
        assert train(name, on_step=trained.append).metrics == metrics and trained == []
    rows = project.go_on(name).metrics

    assert rows[: len(metrics)] == metrics
    assert {path: read_rows(path) for path in rollouts} == rollouts
    assert changed_options(run.path) == ["steps"] * finished
    for row, expected in zip(rows[len(metrics) :], was["next_rows"], strict=True):
        assert_holds(row, only(expected, "step", "phase", "n", "lr"))
        if name.startswith("sft"):  # the weights, the optimizer and the order of the data
            assert row["loss"] == close(expected["loss"])
        else:
            assert task_ids(run.path, row["phase"], row["step"]) == expected["task_ids"]
    if name.startswith("grpo"):  # the draws may differ, but the checkpoint made them
        (turn,) = read_rows(run.path / f"rollouts/train-{step + 1:06}.jsonl")[0]["turns"]
        weights = [0] * len(turn["prompt"]) + [1] * len(turn["tokens"])
        datum = sl.Datum(turn["prompt"] + turn["tokens"], weights)
        assert turn["logprobs"] == close(logprobs(checkpoint, datum, project.GRPO["temperature"]))


def test_a_checkpoint_of_two_ranks_resumes_in_one_process(recorded):
    rows = sl.sft(**project.SHARDED_RUN | {"steps": 4}).metrics
    assert [row["loss"] for row in rows] == close(recorded["sharded_losses"])


@pytest.mark.parametrize("name", ["sft-interrupted", "grpo-interrupted"])
def test_a_run_resumes_from_its_own_config_file(name):
    run = getattr(sl, name.partition("-")[0])(config=f"runs/{name}/config.yaml")
    assert run.metrics[-1]["step"] == 4 and changed_options(run.path) == []


@pytest.mark.parametrize("change", [{"env_args": {"letter": "y"}}, {"data": "repeated.jsonl"}])
def test_a_run_still_refuses_another_experiment(change):
    with pytest.raises(sl.InputError, match=r"letter|data"):
        train("grpo-interrupted", **change)


def test_every_model_gives_the_same_logprobs(recorded):
    """Final models, checkpoints, registered versions, exports and a session's state."""
    assert len(recorded["logprobs"]) >= 19
    for model, expected in recorded["logprobs"].items():
        assert logprobs(model) == close(expected), model


def test_an_adapter_is_exported_again(recorded):
    exported = sl.export(model="runs/grpo", out="exports/again")
    assert logprobs(exported) == close(recorded["logprobs"]["exports/merged"])


def test_a_report_has_the_same_tables():
    def table(name):
        with Path("runs/grpo/report", name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    names = ("curves.csv", "grades.csv")
    stored = [table(name) for name in names]
    for name in names:
        Path("runs/grpo/report", name).unlink()
    sl.report("runs/grpo")
    assert_holds([table(name) for name in names], stored)


@pytest.mark.slow
def test_trackers_go_on_with_their_runs():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_id = read_json("tracked/trackers/wandb.json")["id"]
    rows = sl.sft(**project.TRACKED_RUN | {"steps": 3}).metrics
    curve = EventAccumulator("tracked/tensorboard").Reload().Scalars("train/loss")
    assert [point.step for point in curve] == [1, 2, 3]
    assert [point.value for point in curve] == close([row["loss"] for row in rows])
    assert [path.name for path in Path("tracked/wandb").glob("offline-*/*.wandb")] == [
        f"run-{run_id}.wandb"
    ]


# Evaluations


def episodes(rows):
    """By task and sample. An episode that is played again takes another number of seconds."""
    return {
        (row["task_id"], row["meta"]["sample"]): only(row, "messages", "turns", "reward", "passed")
        | {"meta": only(row["meta"], "seconds", "usage")}
        for row in rows
    }


def episodes_of(name):
    return episodes(read_rows(f"evals/{name}/traces.jsonl"))


def prompts():
    return {row["id"]: row["prompt"] for row in read_rows("test.jsonl")}


@pytest.mark.parametrize("name", project.EVALS)
def test_repeating_an_evaluation_plays_and_judges_nothing_again(name, server):
    stored, figures = episodes_of(name), only(read_json(f"evals/{name}/summary.json"), *FIGURES)
    assert_holds(evaluate(name), figures)
    assert_holds(episodes_of(name), stored)
    assert (server.asked, server.judged) == ([], 0)


@pytest.mark.parametrize("name", ["prod", "hosted", "built-in"])
def test_a_new_evaluation_is_gated_against_a_stored_one(name, server):
    stored = read_json(f"evals/{name}/summary.json")
    evaluate(name)
    new = evaluate(name, model="runs/sft", model_name=None, out="evals/new")
    verdict = sl.gate(candidate="evals/new", baseline=f"evals/{name}")
    assert verdict["difference"] == close(new["reward"] - stored["reward"])
    assert (verdict["n"], server.asked) == (stored["n"], [])
    assert verdict["verdict"] == "pass" or name == "built-in"


@pytest.mark.parametrize("name", project.UNFINISHED_EVALS)
def test_an_unfinished_evaluation_keeps_its_replies_and_ends(name, server):
    """Its file does not say how they were sampled, so they can't be mixed with new ones."""
    stored = read_rows(f"evals/{name}/progress.jsonl")
    summary = evaluate(name)
    assert len(stored) > 1 and read_rows(f"evals/{name}/earlier/eval-1/progress.jsonl") == stored
    assert (summary["n"], summary["errors"]) == (12, 0)
    assert len(server.asked) == (12 if name == "unfinished-hosted" else 0)


def test_an_episode_that_the_endpoint_failed_is_tried_again(server):
    stored = episodes_of("endpoint-failed")
    assert stored.pop(("t3", 0))["reward"] is None
    summary = evaluate("endpoint-failed")
    assert_holds(episodes_of("endpoint-failed"), stored)
    assert_holds(summary, only(read_json("evals/hosted/summary.json"), "n", "reward", "errors"))
    assert server.asked == [prompts()["t3"]]


def test_a_reward_that_raised_costs_no_other_episode(server):
    stored, before = episodes_of("reward-raised"), read_json("evals/reward-raised/summary.json")
    assert stored.pop(("t3", 0))["reward"] is None
    assert_holds(evaluate("reward-raised"), only(before, "n", "pass_rate"))
    assert_holds(episodes_of("reward-raised"), stored)
    assert set(server.asked) <= {prompts()["t3"]}


def test_stored_evaluations_give_the_same_verdict():
    stored = read_json("evals/sft/gate.json")
    verdict = sl.gate(candidate="evals/sft", baseline="evals/prod")
    assert_holds(verdict, only(stored, "verdict", "difference", "interval", "n", "worse", "better"))


def test_the_leaderboard_has_every_finished_evaluation():
    boards = sl.leaderboard("evals")["boards"]
    rows = {Path(row["path"]).name: row for board in boards for row in board["rows"]}
    assert rows.keys() == project.EVALS.keys() | project.ERRORED_EVALS.keys()
    for name in project.EVALS:
        stored = read_json(f"evals/{name}/summary.json")
        assert_holds(rows[name], only(stored, "reward", "pass_rate"))


def test_a_scored_file_is_made_again_from_the_judges_cache(server):
    stored = [only(row, "messages", "scores", "reward") for row in read_rows("scored.jsonl")]
    sl.score("scored.jsonl", **project.SCORE | {"out": "again.jsonl"})
    sl.score("evals/hosted/traces.jsonl", **project.SCORE)
    assert_holds([read_rows("again.jsonl"), read_rows("scored.jsonl")], [stored, stored])
    assert server.judged == 0 and len({row["reward"] for row in stored}) > 1


def test_an_audit_replaces_its_own_report():
    stored = read_json("audit.json")
    sl.audit(**project.AUDIT | {"limit": 5})
    assert read_json("audit.json") != stored
    assert_holds(read_json("audit.json"), only(stored, "ok", "holes"))


# The registry and loops


def aliases(name):
    return sl.models(name)["models"][0]["aliases"]


def test_the_registry_lists_its_versions_lineage_and_history(recorded):
    assert_holds(sl.models()["models"], recorded["models"])


def test_a_stored_verdict_promotes_and_rollbacks_undo_stored_promotions(recorded):
    event = sl.promote(model="runs/sft", name="shop", verdict="evals/sft")
    assert_holds(event, {"version": 4, "previous": 2, "forced": False})
    assert logprobs("shop@prod") == close(recorded["logprobs"]["runs/sft/model"])
    assert [sl.rollback("shop")["version"] for _ in range(2)] == [2, 1]
    assert aliases("shop") == {"prod": 1, "staging": 4}
    assert logprobs("shop@prod") == close(recorded["logprobs"]["runs/sft-full/model"])


def test_a_stored_verdict_that_is_no_pass_promotes_nothing():
    with pytest.raises(sl.InputError, match="verdict"):
        sl.promote(model="base", name="other", verdict="evals/base")


def test_a_stored_run_is_promoted_with_its_lineage():
    sl.promote(model="runs/grpo-full", name="other", force=True)
    (version,) = sl.models("other")["models"][0]["versions"]
    assert [Path(run["path"]).name for run in version["lineage"]["runs"]] == [
        "grpo-full",
        "sft-full",
    ]


def loop_work(name, *stages):
    """What a loop has trained and played. Metrics hold timings, which a second try would change."""
    files = [Path(f"loops/{name}", stage, "metrics.jsonl") for stage in stages]
    played = Path(f"loops/{name}").glob("[eb]*/traces.jsonl")
    return {"metrics": [read_rows(file) for file in files]} | {
        file.parent.name: episodes(read_rows(file)) for file in played
    }


@pytest.mark.parametrize("name", ["promoted", "rejected"])
def test_repeating_a_loop_trains_and_plays_nothing_again(name, recorded):
    stored, work = read_json(f"loops/{name}/gate/gate.json"), loop_work(name, "sft", "grpo")
    for _ in range(2):  # the first call may migrate the folder
        result = project.loop(name)
        assert result["outcome"] == {"promoted": "promoted", "rejected": "fail"}[name]
        assert_holds(result["gate"], only(stored, "verdict", "difference", "n"))
        assert_holds(loop_work(name, "sft", "grpo"), work)
    assert_holds(sl.models()["models"], recorded["models"])


def test_an_interrupted_loop_does_only_the_rest():
    sft, grpo = loop_work("interrupted", "sft", "grpo")["metrics"]
    assert project.loop("interrupted")["outcome"] == "promoted"
    sft_now, grpo_now = loop_work("interrupted", "sft", "grpo")["metrics"]
    assert sft_now == sft and grpo_now[: len(grpo)] == grpo
    assert (grpo[-1]["step"], grpo_now[-1]["step"]) == (1, 2)
    assert changed_options("loops/interrupted/grpo") == []


# Traces and curated data


def conversations(path):
    rows = [only(row, "id", "messages", "start", "status", "scores") for row in read_rows(path)]
    return {row["id"]: row for row in rows}


@pytest.mark.parametrize(
    ("sources", "out"),
    [(project.INGEST, "ingested/traces.jsonl"), (["ingested/traces.jsonl"], "again.jsonl")],
    ids=["over its own output", "from its own output"],
)
def test_ingest_gives_the_same_conversations(sources, out):
    stored = conversations("ingested/traces.jsonl")
    assert sl.ingest(*sources, out=out)["conversations"] == len(stored)
    assert_holds(conversations(out), stored)


def test_a_registered_version_is_served_and_its_recording_takes_more_feedback():
    rows = read_rows("recording.jsonl")
    stored, unrated = conversations("ingested/traces.jsonl"), rows[2]

    def talk(url):
        def post(route, **body):
            answer = httpx2.post(f"{url}/v1/{route}", json=body, trust_env=False)
            return answer.raise_for_status().json()

        post("feedback", id=unrated["id"], score=1)
        ask = {"messages": unrated["messages"][:-1], "temperature": 0, "max_tokens": 4}
        return post("chat/completions", model="shop", **ask)["choices"][0]["message"]["content"]

    reply = project.while_serving(talk, model="shop@staging", record="recording.jsonl")
    assert reply == unrated["messages"][-1]["content"]
    assert read_rows("recording.jsonl")[: len(rows)] == rows
    assert sl.ingest(*project.INGEST, out="again.jsonl")["conversations"] == len(stored) + 1
    stored[unrated["id"]]["scores"]["feedback"] = 1
    assert_holds(conversations("again.jsonl"), stored)


def test_curated_data_trains_evaluates_and_keeps_its_version():
    report = read_json("curated/report.json")
    run = train("sft", data="curated/train.jsonl", eval_data="curated/test.jsonl", steps=1, out="a")
    manifest = read_json(run.path / "manifest.json")
    assert_holds(manifest["tasks"], {"train": report["train"], "eval": report["test"]})
    assert manifest["inputs"]["data"]["version"] == report["sha256"]
    for side in ("train", "test"):
        summary = evaluate("base", data=f"curated/{side}_tasks.jsonl", out=side)
        assert summary["n"] == report["tasks"][side]


def test_curate_reads_stored_traces_and_replaces_its_own_folder():
    stored = only(read_json("curated/report.json"), "read", "kept", "dropped", "reasons")
    assert_holds(sl.curate("ingested/traces.jsonl", out="curated", holdout=0.2), stored)


@pytest.mark.slow
def test_a_pull_keeps_the_traces_that_the_server_has_lost():
    stored = conversations("pulled/traces.jsonl")
    create = "mlflow.MlflowClient('sqlite:///mlflow.db').create_experiment('support')"
    subprocess.run([sys.executable, "-c", f"import mlflow; {create}"], check=True)
    assert_holds(json.loads(command(*project.PULL, "--json")), {"conversations": 2, "pulled": 0})
    assert_holds(conversations("pulled/traces.jsonl"), stored)


# Sessions


def test_a_sessions_state_loads_with_its_optimizer(recorded):
    with sl.session("base", lora_rank=2, **CPU) as session:
        session.load("mine")
        assert project.session_step(session) == close(recorded["session"])


def test_tinker_paths_load_with_their_optimizer(recorded):
    was = recorded["tinker"]

    def load(service):
        client = service.create_training_client_from_state_with_optimizer(was["state"]).result()
        assert project.tinker_step(client) == close(was["next"])
        sampler = service.create_sampling_client(was["sampler"]).result()
        prompt = tinker.ModelInput.from_ints(list(project.DATUM.tokens))
        assert sampler.compute_logprobs(prompt).result()[1:] == close(was["saved"])

    project.with_tinker(load)


# Jobs


def test_a_job_is_listed(root):
    (job,) = json.loads(command("jobs", "--json"))["jobs"]
    assert_holds(job, only(read_json("jobs/remote.json"), "name", "target", "command", "time"))
    assert sl.job("remote").out == root / "fetched/remote"


@pytest.mark.slow
def test_a_running_job_is_fetched_from_its_log_into_its_earlier_copy(server):
    metrics = read_rows("fetched/remote/metrics.jsonl")
    Path("fetched/remote/metrics.jsonl").unlink()
    assert json.loads(command("jobs", "fetch", "remote", "--json"))["state"] == "running"
    assert sl.Run("fetched/remote").metrics == metrics and len(metrics) == 2


@pytest.mark.slow
def test_a_platform_restarts_a_job_with_its_stored_command_and_bundle(recorded):
    first, lost = read_rows("cluster/runs/remote/metrics.jsonl")
    subprocess.run([sys.executable, *recorded["job_command"][1:]], cwd="cluster/job", check=True)
    run = sl.Run("cluster/runs/remote")
    assert run.metrics[0] == first and run.metrics[1]["loss"] == close(lost["loss"])
    assert run.model.is_dir() and changed_options(run.path) == []


@pytest.mark.slow
def test_an_mlflow_export_answers():
    load = "import mlflow, json; model = mlflow.pyfunc.load_model('exports/mlflow')"
    ask = "model.predict({'messages': [{'role': 'user', 'content': 'a b c'}], 'max_tokens': 4})"
    printed = subprocess.check_output([sys.executable, "-c", f"{load}; print(json.dumps({ask}))"])
    assert json.loads(printed)["choices"][0]["message"]["content"] == "zx"
