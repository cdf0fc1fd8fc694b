import os
import signal
import subprocess
import sys
from functools import partial
from itertools import count, islice

import psutil
import pytest

from stemloop.errors import InputError, StemloopError, check_version
from stemloop.utils.parallel import FEW_BATCHES, ProcessPool

PID = "__import__('os').getpid()"
MANY = 3 * FEW_BATCHES


def test_results_come_in_order_from_processes_that_end_with_the_block():
    slow_first = [f"__import__('time').sleep({0.1 * (n == 0)}) or {n}" for n in range(MANY)]
    with ProcessPool(2) as workers:
        assert list(workers.map(eval, slow_first)) == list(range(MANY))
        assert list(workers.map(print, range(MANY))) == [None] * MANY
        pids = set(workers.map(eval, [PID] * MANY))
    assert os.getpid() not in pids and not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize(("cores", "batches"), [(2, FEW_BATCHES), (1, MANY)])
def test_little_work_or_one_core_starts_no_process(cores, batches):
    with ProcessPool(cores) as workers:
        assert set(workers.map(eval, [PID] * batches)) == {os.getpid()}


def test_only_a_few_batches_are_read_ahead():
    endless = count()
    with ProcessPool(2) as workers:
        assert list(islice(workers.map(abs, endless), 50)) == list(range(50))
    assert next(endless) <= 55


@pytest.mark.parametrize("cores", [1, 2])
def test_an_error_comes_after_the_results_before_it(cores):
    def cut_short():
        yield from [1] * MANY
        raise InputError("cut short")

    check = partial(check_version, known=1, what="it")
    with ProcessPool(cores) as workers:
        for batches, message in ((cut_short(), "cut short"), ([1] * MANY + [2, 0], "newer")):
            results = []
            with pytest.raises(InputError, match=message):
                for result in workers.map(check, batches):
                    results.append(result)
            assert len(results) == MANY


def test_a_dead_worker_is_a_clear_error():
    with ProcessPool(2) as workers, pytest.raises(StemloopError, match=r"died \(exit code 7\)"):
        list(workers.map(os._exit, [7] * MANY))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_script_needs_no_main_guard_and_leaves_no_orphan(tmp_path, how):
    (script := tmp_path / "script.py").write_text(
        "import itertools, time\n"
        "from stemloop.utils.parallel import ProcessPool\n"
        "with ProcessPool(2) as workers:\n"
        "    for n, _ in enumerate(workers.map(time.sleep, itertools.repeat(0.01))):\n"
        "        if n == 20: print('working', flush=True)\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], **pipes) as main:
        assert main.stdout.readline() == "working\n"
        assert len(psutil.Process(main.pid).children()) == 2
        main.send_signal(how)
        # The workers share its standard error, so this returns only when they have ended too.
        printed, errors = main.communicate(timeout=60)
    assert not printed and errors.count("Traceback") == (how == signal.SIGINT)
