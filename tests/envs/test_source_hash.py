"""What counts as a change to a reward's code."""

import pytest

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
