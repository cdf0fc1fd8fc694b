import json

import pytest

from stemloop.envs.loading import read_tasks
from stemloop.envs.retail.env import Retail
from stemloop.rollout.scorer import Scorer
from stemloop.rollout.script_player import play_scripts


@pytest.fixture(scope="session")
def folder(public):
    return public / "retail"


@pytest.fixture(scope="session")
def rows(folder):
    return lambda name: [json.loads(line) for line in (folder / name).read_bytes().splitlines()]


@pytest.fixture(scope="session")
def strict(folder):
    return Retail(folder / "retail_db.json")


@pytest.fixture(scope="session")
def published(folder):
    return Retail(folder / "retail_db.json", "published")


@pytest.fixture(scope="session")
def val(strict, folder):
    return read_tasks(strict, str(folder / "retail_val.jsonl"))


@pytest.fixture(scope="session")
def train(strict, folder):
    return read_tasks(strict, str(folder / "retail_train.jsonl"))


@pytest.fixture(scope="session")
def generated():
    return Retail().generate_tasks("train", 66, 0)


@pytest.fixture(scope="session")
def play():
    """The scored traces of a script, played through the real episode runner."""

    def run(env, tasks, script):
        with Scorer(env) as scorer:
            traces = play_scripts(scorer.runner, [(t, script) for t in tasks])
            scored = scorer.score(list(zip(tasks, traces, strict=True)))
        assert [trace.meta for trace in scored if trace.status != "ok"] == []
        return scored

    return run
