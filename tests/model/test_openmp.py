import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, time, torch
from stemloop.model import openmp

def threads_become(count):
    deadline = time.monotonic() + 30
    while len(os.listdir("/proc/self/task")) != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)

cores, busy = len(os.sched_getaffinity(0)), False
real, openmp._others_seconds = openmp._others_seconds, lambda _: busy * cores * time.monotonic()
torch.set_num_threads(2)
x = torch.randn(300, 3000)
before = x.sum()
openmp.watch_load()
idle = len(os.listdir("/proc/self/task"))
busy = True
threads_become(idle + cores)
assert x.sum() == before and real(os.sched_getaffinity(0)) > 0
busy = False
threads_become(idle)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP has this switch")
def test_a_spare_team_sleeps_only_while_other_programs_are_busy():
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=variables, check=True)
