import sys

import pytest

from stemloop.envs.user_code import load_name
from stemloop.errors import InputError


@pytest.fixture
def project(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] == "bakery"]:
        del sys.modules[name]


def test_a_file_in_a_package_imports_from_it_in_every_way(project):
    imports = "from .. import N\nfrom ..menu import MENU\nfrom .near import M\nimport bakery.menu\n"
    project(
        {
            "src/bakery/__init__.py": "N = 1",
            "src/bakery/menu.py": "MENU = []",
            "src/bakery/rl/__init__.py": "",
            "src/bakery/rl/near.py": "M = 2",
            "src/bakery/rl/rewards.py": f"{imports}found = N, M, MENU is bakery.menu.MENU",
        }
    )
    assert load_name("src/bakery/rl/rewards.py:found", {}) == (1, 2, True)


def test_two_packages_of_one_name_stay_apart(project):
    for side in "ab":
        project(
            {
                f"{side}/bakery/__init__.py": f"N = {side!r}",
                f"{side}/bakery/r.py": "from . import N",
            }
        )
    assert [load_name(f"{side}/bakery/r.py:N", {}) for side in "ab"] == ["a", "b"]


def test_a_folder_needs_no_init_file(project):
    project({"bakery/a.py": "N = 3", "bakery/r.py": "from .a import N\nimport bakery.a"})
    assert load_name("bakery/r.py:N", {}) == 3


def test_a_file_with_no_relative_import_does_not_run_its_package(project):
    project({"bakery/__init__.py": "raise ImportError", "bakery/r.py": "N = 4"})
    assert load_name("bakery/r.py:N", {}) == 4


def test_a_modules_name_is_answered_with_its_file(project):
    project({"bakery/r.py": "N = 4"})
    with pytest.raises(InputError, match=r"write bakery/r\.py:N"):
        load_name("bakery.r:N", {})
