"""Follow docs/tutorial.md as a reader would, with the real model.

A `python` block is saved under the name in its first line, a `bash` block is run, and each line of
a `text` block must be in the output of the `bash` block before it. The `sh` block only installs.
"""

import json
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
from support import code_blocks, free_port, read_jsonl, shell_commands

import stemloop as sl

PROGRAMS = {"stemloop": [sys.executable, "-m", "stemloop"], "python": [sys.executable]}


@contextmanager
def server(command, folder):
    """Run a server until the block ends. Gives the line that it prints once it is ready."""
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert "http://127.0.0.1" in line, f"{command} did not start"
            yield line
        finally:
            process.terminate()


def without_numbers(line):
    """Scores differ between processors, and with them the padding of tables."""
    return re.sub(r"[+-]?\d[\d.]*", "N", " ".join(line.split()))


def follow(blocks, folder):
    """Run the blocks. Returns each block of output on the page, with what was really printed."""
    ports, outputs, printed = {"serve": free_port(), "dashboard": 0}, [], ""
    with ExitStack() as servers:
        for language, text in blocks:
            if language == "python":
                name = text.splitlines()[0].removeprefix("# ")
                (folder / name).write_text(text.replace(":8000", f":{ports['serve']}"))
            elif language == "bash":
                printed = ""
                for program, *arguments in shell_commands(text):
                    command = PROGRAMS[program] + arguments
                    if arguments[0] in ports:
                        command += ["--port", str(ports[arguments[0]])]
                        printed += servers.enter_context(server(command, folder))
                    else:
                        printed += subprocess.check_output(command, cwd=folder, text=True)
            elif language == "text":
                outputs.append((text, printed))
    return outputs


def stale(outputs):
    """The lines that the page shows but that were not printed, with what was printed instead."""
    return "\n".join(
        f"the page shows {missing}, but the output is:\n{printed}"
        for shown, printed in outputs
        for real in [set(map(without_numbers, printed.splitlines()))]
        if (missing := [x for x in shown.splitlines() if x and without_numbers(x) not in real])
    )


def test_the_steps_that_need_no_model_print_what_the_page_shows(tmp_path):
    blocks = code_blocks("docs/tutorial.md")
    first_with_model = next(i for i, (_, text) in enumerate(blocks) if "--model" in text)
    outputs = follow(blocks[:first_with_model], tmp_path)
    assert len(outputs) == 3
    for shown, printed in outputs:
        assert set(shown.splitlines()) <= {"", *printed.splitlines()}, printed


@pytest.mark.slow
@pytest.mark.learns
def test_the_tutorial_ends_with_a_better_model_in_production(smol, tmp_path, monkeypatch):
    monkeypatch.delenv("STEMLOOP_REGISTRY", raising=False)
    outputs = follow(code_blocks("docs/tutorial.md"), tmp_path)

    verdict = json.loads((tmp_path / "evals/new/gate.json").read_text())
    assert verdict["verdict"] == "pass" and verdict["n"] == 90
    assert verdict["baseline"]["mean"] < 0.4 and verdict["candidate"]["mean"] > 0.75
    assert sum(row.get("updates", 0) for row in sl.Run(tmp_path / "runs/grpo").metrics) == 4
    (trace,) = read_jsonl(tmp_path / "next-round.jsonl")
    assert trace["scores"] == {"feedback": 1}
    assert trace["messages"][-1]["meta"]["model"] == "support@2"
    assert 'refund {"order": 731}\n' in [printed for _, printed in outputs]
    if problems := stale(outputs):
        pytest.fail(problems)
