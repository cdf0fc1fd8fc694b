from stemloop.formats.traces import hash_tasks
from stemloop.records import Task


def test_the_hash_of_tasks_stays_what_stored_runs_hold():
    task = Task("1", [{"role": "user", "content": "é"}], info={"answer": 2})
    assert hash_tasks([task]) == "b34ea83415620b050147c71594c8a32ca3425e7fe67134aaaf6e5e081ba8de51"
