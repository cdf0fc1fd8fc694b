"""A job's files as an archive or a folder, and back."""

import gzip
import hashlib
import io
import shutil
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import yaml

from stemloop.errors import InputError, first_line
from stemloop.launchers.spec import JobSpec
from stemloop.records import Json

CONFIG_FILE = "job.yaml"
FORMAT = 1  # of the bundle, of the command that runs it, and of the places that it writes to
MAX_BYTES, MAX_FILES = 2**29, 10_000


class _Dumper(yaml.SafeDumper):
    """Quotes text such as "1e-5", which is no number to YAML 1.1, but is one to our reader."""


_Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, '"' if text[:1] in "+-.0123456789" else None
    ),
)


def dump_config(config: Json) -> str:
    try:
        return yaml.dump(config, Dumper=_Dumper, sort_keys=False)
    except yaml.representer.RepresenterError as error:
        raise InputError(
            f"a job's options travel as YAML, which can't hold {error.args[-1]!r:.80}"
        ) from error


def hash_files(files: Mapping[str, Path]) -> str:
    digest = hashlib.sha256()
    for name in sorted(files):
        with files[name].open("rb") as file:
            digest.update(f"{name!a}\0".encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def make_archive(spec: JobSpec) -> bytes:
    """A .tar.gz, the same for the same names and contents."""
    packed = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as tar,
    ):
        for name, path in sorted(spec.files.items()):
            member, found = tarfile.TarInfo(name), path.stat()
            member.size, member.mode = found.st_size, _mode(found.st_mode)
            with path.open("rb") as file:
                tar.addfile(member, file)
    return packed.getvalue()


def copy(spec: JobSpec, folder: Path) -> None:
    _copy(spec.files, folder)


def _copy(files: Mapping[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
        (folder / name).chmod(_mode(path.stat().st_mode))


def _mode(mode: int) -> int:
    return 0o755 if mode & 0o100 else 0o644


def unpack(source: Path, folder: Path) -> None:
    """From a folder or an archive. Only plain files are written, and only below `folder`."""
    if source.is_dir():
        found = {p.relative_to(source).as_posix(): p for p in source.rglob("*") if p.is_file()}
        # A mounted ConfigMap has a second copy of each file, in ..data.
        return _copy({name: path for name, path in found.items() if name[0] != "."}, folder)
    try:
        with tarfile.open(source) as tar:
            extract(tar, folder)
    except (tarfile.TarError, EOFError, zlib.error, FileNotFoundError) as error:
        raise InputError(f"can't unpack {source}: {first_line(error)}") from error


def extract(tar: tarfile.TarFile, folder: Path) -> None:
    """Raises TarError at a link, a device, or a name that leads out of `folder`."""
    for member in tar:
        if not member.isdir():
            _extract(tar, member, folder)


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> None:
    name, path = PurePosixPath(member.name), folder / member.name
    inside = ".." not in name.parts and path.resolve().is_relative_to(folder.resolve())
    if not (member.isfile() and inside and (content := tar.extractfile(member))):
        raise tarfile.TarError(f"{member.name!r} is not a plain file inside the archive")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(content, file)
    path.chmod(_mode(member.mode))
