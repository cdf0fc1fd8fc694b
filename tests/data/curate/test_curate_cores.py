import json
import runpy

from support import ROOT

import stemloop as sl
from stemloop.formats import json_stream as stream
from stemloop.utils import parallel as workers


def test_any_number_of_cores_gives_the_same_bytes(make, tmp_path, monkeypatch):
    """The second time with other batches too, and with a grader that can't leave this process."""
    benchmark = runpy.run_path(ROOT / "benchmarks/data/traces.py")
    sources = benchmark["write_logs"](40, "requests", tmp_path)
    (tmp_path / "chats").mkdir()
    sources += benchmark["write_logs"](100, "chat", tmp_path / "chats")
    sl.ingest(*sources, out=(traces := tmp_path / "traces.jsonl"))
    first = json.loads(traces.read_text().splitlines()[0])
    (tmp_path / "eval.jsonl").write_text(json.dumps(first))
    graded, started = [], []

    def reward(task, trace):
        graded.append(task.id)
        return len(trace.reply) % 9 > 0

    class Counted(workers._Worker):
        def __init__(self):
            started.append(super().__init__())

    monkeypatch.setattr(workers, "_Worker", Counted)
    folders = []
    for cores, chunk in ((1, 2**20), (2, 2**15)):
        monkeypatch.setattr(workers, "usable_cores", lambda cores=cores: cores)
        monkeypatch.setattr(stream, "CHUNK", chunk)
        out = tmp_path / f"on {cores}"
        report = sl.curate(traces, out=out, env=reward, exclude=tmp_path / "eval.jsonl")
        files = [*sorted(out.iterdir()), out.with_suffix(".originals")]
        folders.append([file.read_bytes() for file in files])
    assert folders[0] == folders[1] and len(started) == 2
    assert graded[: len(graded) // 2] == graded[len(graded) // 2 :]
    assert {"duplicate", "near_eval", "grader"} <= report["reasons"].keys()
    assert report["preferences"]["train"] and report["tasks"]["follow_ups"]
