"""`python -m ... FILE COMMAND...` saves the first node's output in FILE, to outlive its pod."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def main(file: str, *command: str) -> int:
    if os.environ.get("PET_NODE_RANK", "0") != "0":
        os.execvp(command[0], command)
    try:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        saved = Path(file).open("wb", buffering=0)  # noqa: SIM115
    except OSError as error:
        user, group = os.getuid(), os.getgid()
        fix = f"make room on the volume, and give its top folder to group {group} with write access"
        print(f"error: user {user} can't write {file} ({error.strerror}): {fix}", file=sys.stderr)
        return 2
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    with saved, child:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda caught, _: child.send_signal(caught))
        for line in child.stdout or ():
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()
            with suppress(OSError):  # the run reports a full disk itself
                saved.write(line)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
