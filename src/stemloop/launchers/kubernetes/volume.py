"""Copying files to and from the PersistentVolumeClaim, through a short-lived helper pod."""

import hashlib
import json
import logging
import secrets
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from stemloop.errors import InputError, StemloopError, first_line
from stemloop.launchers import bundle
from stemloop.launchers.config import LaunchConfig
from stemloop.launchers.kubernetes import pods
from stemloop.launchers.kubernetes.client import Cluster
from stemloop.launchers.polling import polls, split_lines
from stemloop.launchers.spec import Files
from stemloop.records import Json

log = logging.getLogger("stemloop")

START_SECONDS, LIFE_SECONDS = 1200, 12 * 3600
FATAL_REASONS = ("ErrImage", "ImagePullBackOff", "InvalidImageName", "CreateContainer")
STDOUT, STDERR, RESULT = 1, 2, 3  # the channels of an exec WebSocket


def copier_pod(job: LaunchConfig) -> Json:
    """The helper pod's manifest. Its image needs only a shell, GNU tar and coreutils."""
    container = {
        "name": "copy",
        "command": ["sleep", str(LIFE_SECONDS)],  # so it ends even if we are killed
        "resources": pods.fixed_resources({"cpu": "500m", "memory": "512Mi"}),
    }
    spec = pods.pod_spec(job, container, {pods.STORE: pods.store_volume(job)}) | {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
    }
    return pods.manifest("Pod", "stemloop-copy", job, spec=spec)


@contextmanager
def open_volume(cluster: Cluster, pod: Json) -> Iterator["Volume"]:
    """Start the helper `pod`, and delete it after the block."""
    name, spec = f"{pod['metadata']['name']}-{secrets.token_hex(4)}", dict(pod["spec"])
    claim = _claims(pod)[0]
    if not (found := cluster.find(cluster.path("PersistentVolumeClaim", claim))):
        raise InputError(f"the volume {claim} is gone from namespace {cluster.namespace}")
    # Any other volume attaches to one node at a time. nodeName puts us there even if it is full.
    shared = "ReadWriteMany" in found["spec"]["accessModes"]
    for other in [] if shared else cluster.list_all("Pod"):
        if other["status"].get("phase") == "Running" and claim in _claims(other):
            spec["nodeName"] = other["spec"]["nodeName"]
            spec.pop("nodeSelector", None)
    cluster.create(pod | {"metadata": pod["metadata"] | {"name": name}, "spec": spec})
    try:
        log.info("starting the pod %s, to reach the volume %s", name, claim)
        _wait_for_pod(cluster, name)
        yield Volume(cluster, name, claim)
    finally:
        try:
            cluster.delete("Pod", name)
        except StemloopError as error:
            log.warning("the pod %s was left behind: %s", name, error)


def _claims(pod: Json) -> list[str]:
    claims = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", []))
    return [claim["claimName"] for claim in claims if claim]


def _wait_for_pod(cluster: Cluster, name: str) -> None:
    seen = {""}
    late = f"no pod could use the volume within {START_SECONDS // 60} minutes"
    for _ in polls(START_SECONDS, f"{late}: see `{cluster.kubectl} get events`"):
        found = cluster.call("GET", cluster.path("Pod", name))
        phase, reason = found["status"].get("phase"), pods.waiting_reason(found)
        if reason.startswith(FATAL_REASONS) or phase in ("Failed", "Succeeded"):
            raise InputError(
                f"the image does not start ({reason or phase}): check --image and job.pull_secret"
            )
        if reason not in seen:
            seen.add(reason)
            log.info("waiting: %s", reason)
        if phase == "Running":
            return


class Volume:
    """File operations in the helper pod. Paths reach its shell as arguments, never as code."""

    def __init__(self, cluster: Cluster, pod: str, claim: str) -> None:
        self.cluster, self.pod, self.claim = cluster, pod, claim

    def exists(self, path: str) -> bool:
        return bool(self._run_for_text('if [ -e "$1" ]; then echo yes; fi', path))

    def check_writable(self) -> None:
        if not self._run_for_text('if [ -w "$1" ]; then echo yes; fi', pods.STORE):
            raise InputError(
                f"user {pods.USER} can't write to the volume {self.claim}, whose storage ignores "
                f"fsGroup: give its top folder to group {pods.USER}, with write access"
            )

    def upload(self, folder: str, files: Files) -> None:
        """Upload a folder atomically, unless it exists: its name is a hash of its contents."""
        if self.exists(folder):
            return
        self.check_writable()
        size = sum(map(_size, files.values()))
        usage = self._run_for_text('df -Pk "$1"', pods.STORE).splitlines()[-1]
        free = 1024 * int(usage.split()[-3])
        if size > free:
            raise InputError(
                f"the volume {self.claim} has {free / 1e9:.2f} GB free, and {size / 1e9:.2f} GB "
                "must be copied there: enlarge it, or set another job.volume"
            )
        log.info("copying %.1f MB to the volume %s", size / 1e6, self.claim)
        scratch = f"{folder}.{self.pod}.partial"
        try:
            for name, content in files.items():
                self._upload_file(f"{scratch}/{name}", content)
            self._run_for_text('[ -e "$2" ] || mv "$1" "$2"', scratch, folder)
        finally:
            with suppress(StemloopError):
                self._run_for_text('rm -rf "$1"', scratch)

    def _upload_file(self, path: str, content: Path | bytes) -> None:
        digest = hashlib.sha256()

        def chunks() -> Iterator[bytes]:
            with bundle.open_content(content) as file:
                while chunk := file.read(2**18):
                    digest.update(chunk)
                    yield chunk

        # The exec protocol can't close stdin, so `head` is told where the file ends.
        script = 'mkdir -p "${1%/*}" && head -c "$2" > "$1" && sha256sum < "$1"'
        answer = b"".join(self._run(script, [path, str(_size(content))], chunks()))
        if answer.split()[:1] != [digest.hexdigest().encode()]:
            raise StemloopError(f"{path} changed on its way to the volume; repeat the command")

    def download(self, folder: str, target: Path) -> None:
        # tar exits with 1 when a running job changes a file under it.
        script = 'tar -C "$1" --exclude=".[!./]*" --hard-dereference -chf - . || [ $? = 1 ]'
        stream = self._run(script, [folder])
        file: Any = SimpleNamespace(read=lambda _size: next(stream, b""))  # tarfile buffers it
        try:
            with tarfile.open(fileobj=file, mode="r|", bufsize=2**18) as archive:
                bundle.extract(archive, target)
        except tarfile.TarError as error:
            raise StemloopError(f"can't copy {folder}: {first_line(error)}") from error
        for _ in stream:  # read on to the exit code
            pass

    def read_lines(self, path: str) -> Iterator[str]:
        return split_lines(self._run('cat "$1"', [path]))

    def _run_for_text(self, script: str, *arguments: str) -> str:
        return b"".join(self._run(script, arguments)).decode(errors="replace").strip()

    def _run(
        self, script: str, arguments: Iterable[str], stdin: Iterable[bytes] | None = None
    ) -> Iterator[bytes]:
        """Run a shell script in the pod, and yield its stdout. Raises if it fails."""
        query = [("command", word) for word in ["sh", "-c", script, "sh", *arguments]]
        query += [(name, "true") for name in ["stdout", "stderr", *(["stdin"] if stdin else [])]]
        received = {STDERR: b"", RESULT: b""}
        path = f"{self.cluster.path('Pod', self.pod)}/exec"
        with self.cluster.open_socket(path, query) as socket:
            for chunk in stdin or ():
                socket.send_binary(b"\0" + chunk)
            while not received[RESULT] and isinstance(message := socket.recv(), bytes):
                if message[0] != STDOUT:
                    received[message[0]] = received.get(message[0], b"")[-2000:] + message[1:]
                elif len(message) > 1:
                    yield message[1:]
        result = json.loads(received[RESULT] or b'{"message": "the connection was lost"}')
        if result.get("status") != "Success":
            cause = received[STDERR].decode(errors="replace").strip() or result.get("message")
            raise StemloopError(f"on the volume {self.claim}: {str(cause).splitlines()[-1]}")


def _size(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size
