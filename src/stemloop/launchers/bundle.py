"""The bundle, which holds a job's config, code and data: hashing, archiving and unpacking it."""

import gzip
import hashlib
import io
import shutil
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import IO

import yaml

from stemloop.errors import InputError, first_line
from stemloop.records import Json

CONFIG_FILE, ARCHIVE_FILE = "job.yaml", "bundle.tar.gz"
FORMAT = 1  # covers the bundle, the command that runs it, and the paths that it writes to


class _Dumper(yaml.SafeDumper):
    """Quotes strings such as "1e-5", which YAML 1.1 reads as text but our loader as a number."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        looks_numeric = tag.endswith(":str") and value[:1] in "+-.0123456789"
        return super().represent_scalar(tag, value, '"' if looks_numeric else style)


def dump_config(config: Json) -> str:
    try:
        return yaml.dump(config, Dumper=_Dumper, sort_keys=False)
    except yaml.representer.RepresenterError as error:
        value = f"{error.args[-1]!r:.80}"
        raise InputError(f"a job's options travel as YAML, which can't hold {value}") from error


def open_content(content: Path | bytes) -> IO[bytes]:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def hash_files(files: Mapping[str, Path]) -> str:
    parts = (f"{name!a}\0".encode() + hash_file(files[name]) for name in sorted(files))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def make_archive(files: Mapping[str, Path]) -> bytes:
    """A reproducible .tar.gz: the same names and contents give the same bytes."""
    packed = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as tar,
    ):
        for name, path in sorted(files.items()):
            member, stat = tarfile.TarInfo(name), path.stat()
            member.size, member.mode = stat.st_size, _plain_mode(stat.st_mode)
            with path.open("rb") as file:
                tar.addfile(member, file)
    return packed.getvalue()


def unpack(source: Path, folder: Path) -> None:
    """Copy a bundle, given as a folder or an archive, into `folder`."""
    if source.is_dir():
        for path in filter(Path.is_file, source.rglob("*")):
            # A mounted ConfigMap has a second copy of each file, in ..data.
            if not (name := path.relative_to(source).as_posix()).startswith("."):
                with path.open("rb") as content:
                    _write_file(folder / name, content, path.stat().st_mode)
        return
    try:
        with tarfile.open(source) as tar:
            extract(tar, folder)
    except (tarfile.TarError, EOFError, zlib.error, FileNotFoundError) as error:
        raise InputError(f"can't unpack {source}: {first_line(error)}") from error


def extract(tar: tarfile.TarFile, folder: Path) -> None:
    """Extract plain files. Raises TarError at a link, a device, or a path that leaves `folder`."""
    for member in (member for member in tar if not member.isdir()):
        name, path = PurePosixPath(member.name), folder / member.name
        is_inside = ".." not in name.parts and path.resolve().is_relative_to(folder.resolve())
        if not (member.isfile() and is_inside and (content := tar.extractfile(member))):
            raise tarfile.TarError(f"{member.name!r} is not a plain file inside the archive")
        _write_file(path, content, member.mode)


def _write_file(path: Path, content: IO[bytes], mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(content, file)
    path.chmod(_plain_mode(mode))


def _plain_mode(mode: int) -> int:
    return 0o755 if mode & 0o100 else 0o644
