import tarfile

import pytest
from released import mock_server, project


@pytest.fixture(scope="session")
def stored_files():
    with tarfile.open(project.ARCHIVE) as archive:
        return [(member, archive.extractfile(member).read()) for member in archive]


@pytest.fixture(autouse=True)
def root(stored_files, tmp_path, monkeypatch):
    """The stored project, as if it had been made in this folder, which is the working one."""
    for member, content in stored_files:
        path = tmp_path / member.name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.replace(project.BUILT_AT.encode(), bytes(tmp_path)))
        path.chmod(member.mode)
    monkeypatch.chdir(tmp_path)
    for name, value in project.VARIABLES.items():
        monkeypatch.setenv(name, value)
    return tmp_path


@pytest.fixture
def recorded(root):
    """What the released code answered."""
    return project.read_json(root / "recorded.json")


@pytest.fixture
def server():
    with mock_server.running() as server:
        yield server
