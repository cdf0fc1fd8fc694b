"""What counts as a change to a reward's code."""

import hashlib

import pytest

import stemloop as sl
from stemloop.envs.config import EnvConfig
from stemloop.envs.loading import load_env
from stemloop.envs.source_hash import hash_sources

REWARD = "\ndef reward(task, trace):\n    steps = 1\n    return steps * worth()\n"
LOOKED_UP = "def worth():\n    return TABLE['a']\n"


def hashes(folder, monkeypatch, text, helper=""):
    """With 1, then 2, in place of each N."""
    monkeypatch.syspath_prepend(folder)
    found = []
    for number in "12":
        (folder / "reward.py").write_text(text.replace("N", number) + REWARD)
        (folder / "hash_helper.py").write_text(helper.replace("N", number))
        found.append(hash_sources(load_env(EnvConfig(env=f"{folder}/reward.py:reward"))))
    return found


@pytest.mark.parametrize(
    "text",
    [
        "from hash_helper import worth",
        "from hash_helper import *",
        "try:\n    from hash_helper import worth\nexcept ImportError:\n    pass",
        "def worth():\n    import hash_helper\n    return hash_helper.worth()",
        LOOKED_UP + "TABLE = {'a': N}",
        LOOKED_UP + "TABLE = {}\nTABLE['a'] = N",
        LOOKED_UP + "TABLE = {}\nTABLE.update(a=N)",
        LOOKED_UP + "TABLE = {}\nfor key in 'ab':\n    TABLE[key] = N",
    ],
)
def test_what_a_reward_uses_counts(tmp_path, monkeypatch, text):
    first, second = hashes(tmp_path, monkeypatch, text, "def worth():\n    return N")
    assert first["reward_code"] != second["reward_code"]
    assert first["environment_code"] == second["environment_code"]


@pytest.mark.parametrize(
    "text",
    ["# N", "UNUSED = 3\nother = N", "if __name__ == '__main__':\n    steps = N\n    math.sqrt(N)"],
)
def test_the_rest_of_a_script_does_not(tmp_path, monkeypatch, text):
    text = "import math\ndef worth():\n    return math.pi\n" + text
    first, second = hashes(tmp_path, monkeypatch, text)
    assert first == second


USER_FILE = '''import stemloop as sl

def stock(sku: str):
    """Look up the stock."""
    return sl.__name__

class Game:
    def score(self, trace):
        return 1

def agent(task, base_url):
    return 1

tools = sl.Env(tools=[stock], episode=Game)
judge = sl.Judge("Be kind.", model="m", base_url="http://127.0.0.1/v1", cache=False)
'''


@pytest.fixture
def user_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "u.py").write_text(USER_FILE)


@pytest.mark.parametrize(
    ("options", "agent", "stored"),
    [
        ({"env": "mcq"}, None, "4d9288ed788d 325da6e5444a"),
        ({"env": "toolcall"}, None, "0ee2e58fab0f 325da6e5444a"),
        ({"env": "math"}, None, "eee37458e094 325da6e5444a"),
        ({"env": "triage"}, None, "0ee2e58fab0f 325da6e5444a"),
        ({"env": "retail"}, None, "3d01692f4b44 55d9f91919e8"),
        ({"env": "u.py:tools"}, None, "ea60389700b4 3fd202154b50"),
        ({"env": "u.py:judge"}, None, "36a55231baeb 325da6e5444a"),
        ({"env": "mcq", "rewards": {"think_format": 1}}, "u.py:agent", "e786ebab9036 1663a1b0dee6"),
    ],
)
def test_hashes_equal_those_in_stored_runs(user_file, options, agent, stored):
    """If this fails, `gate`, `loop` and resuming would take stored work for another experiment."""
    found = hash_sources(load_env(EnvConfig(**options), agent=agent))
    assert [digest[:12] for digest in found.values()] == stored.split()


@pytest.mark.parametrize(
    ("env", "released"), [("triage", "c05eb5122553"), ("retail", "ed69c492f37b")]
)
def test_generated_tasks_equal_those_of_the_released_version(tmp_path, env, released):
    """A run stores the hash of its tasks, and won't resume on others."""
    digest = hashlib.sha256()
    for split in ("train", "dev", "test"):
        sl.tasks(env=env, split=split, count=33, out=tmp_path / "tasks.jsonl")
        digest.update((tmp_path / "tasks.jsonl").read_bytes())
    assert digest.hexdigest()[:12] == released


def test_another_checkout_of_stemloop_is_not_the_users_code(user_file, tmp_path, monkeypatch):
    env = load_env(EnvConfig(env="u.py:tools"))
    before = hash_sources(env)
    (tmp_path / "src/stemloop").mkdir(parents=True)
    (tmp_path / "src/stemloop/__init__.py").write_text("VERSION = 2")
    monkeypatch.syspath_prepend(tmp_path / "src")
    assert hash_sources(env) == before
