"""The files that curation leaves."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np

from stemloop.chat.json_text import dumps, loads
from stemloop.data.curate.choose_tasks import TaskChoice
from stemloop.data.curate.dedup import among, equal, is_in
from stemloop.data.curate.features import REASONS, Ledger
from stemloop.data.curate.fingerprints import key_of
from stemloop.data.curate.lines import Piece, Plan, Writer
from stemloop.data.curate.minhash import Mask
from stemloop.data.curate.split import Split
from stemloop.errors import InputError, check_version
from stemloop.formats import originals
from stemloop.records import Json
from stemloop.utils.parallel import ProcessPool

FORMAT = 1
CHUNK = 2**18  # bytes
DATA = ("train", "test", "train_tasks", "test_tasks")
PAIRS = ("train_preferences", "test_preferences")
HASHED = {"sha256": DATA, "preferences_sha256": PAIRS, "dropped_sha256": ("dropped",)}  # by field
FILES = {"report.json", *(f"{name}.jsonl" for names in HASHED.values() for name in names)}


def is_curated(out: Path) -> bool:
    """The folder is replaced whole, so it must hold nothing but an unchanged curation."""
    names = {path.name for path in out.glob("*")} - {".DS_Store"}
    report: Json = {}
    with suppress(OSError, ValueError, TypeError):
        report |= loads((out / "report.json").read_bytes())
    ours = FILES if "preferences_sha256" in report else FILES - {f"{n}.jsonl" for n in PAIRS}
    if foreign := sorted(names - ours if report.get("kind") == "curate" else names):
        raise InputError(f"{out} holds {foreign[0]}, which curate did not write; choose another")
    check_version(report.get("format", FORMAT), FORMAT, out)
    for field, parts in HASHED.items():
        if field in report and report[field] != _version(_hash(out, name) for name in parts):
            raise InputError(
                f"{out} was changed after curate wrote it, and replacing it would lose that; "
                "move it away, or choose another --out"
            )
    return True


def _hash(folder: Path, name: str) -> bytes:
    with suppress(FileNotFoundError), (folder / f"{name}.jsonl").open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return b""


def _version(hashes: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def write(
    folder: Path, chosen: TaskChoice, split: Split, workers: ProcessPool
) -> tuple[Counter[str], Json]:
    """Write the rows. Returns what `Writer` counted, and the hashes for the report."""
    choice = chosen.choice
    writer = Writer(choice.config.follow_ups, choice.config.unrated, choice.ledger.turn_names)
    counts: Counter[str] = Counter()
    hashes = {name: hashlib.sha256() for names in HASHED.values() for name in names}
    with ExitStack() as stack:
        files = {
            name: stack.enter_context((folder / f"{name}.jsonl").open("wb")) for name in hashes
        }
        (real := folder / originals.SUFFIX).touch(0o600)
        files["originals"] = stack.enter_context(real.open("wb"))
        files["originals"].write(dumps(originals.HEADER) + b"\n")
        for written in workers.map(writer, _plans(chosen, split)):
            counts.update(written.counts)
            for name, pieces in written.pieces.items():
                for chunk in _chunks(pieces):
                    files[name].write(chunk)
                    if name in hashes:
                        hashes[name].update(chunk)
                _start_saving(files[name])
    return counts, {
        field: _version(hashes[name].digest() for name in parts) for field, parts in HASHED.items()
    }


def _chunks(pieces: list[Piece]) -> Iterator[bytes]:
    """Few large writes are faster, but all of a long conversation's tasks would fill memory."""
    held, size = [], 0
    for text, length in pieces:
        held.append(text[:length])
        if (size := size + length) >= CHUNK:
            yield b"".join(held)
            held, size = [], 0
    yield b"".join(held)


def _start_saving(file: IO[bytes]) -> None:
    """Have Linux write to disk while we work, so that the final sync waits for little."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _plans(chosen: TaskChoice, split: Split) -> Iterator[Plan]:
    choice, ledger, turns = chosen.choice, chosen.choice.ledger, chosen.turns
    heirs = np.array(list(chosen.named_after.values()), np.int64)
    written = among(len(choice.kept), turns["row"][chosen.tasks | chosen.pairs], heirs)
    written |= choice.kept
    renamed = _renamed(ledger, written)
    edges = np.searchsorted(turns["row"], np.array(ledger.starts, np.int32)).tolist()
    ranges = zip(ledger.batches, pairwise(ledger.starts), pairwise(edges), strict=True)
    for chats, (start, end), (first, last) in ranges:
        rows, own = slice(start, end), slice(first, last)
        dropped = (start + np.flatnonzero(~choice.kept[rows])).tolist()
        heirs_of = {
            i: row for i in range(first, last) if (row := chosen.named_after.get(i)) is not None
        }
        yield Plan(
            chats,
            start,
            test=split.test[rows],
            written=written[rows],
            clusters=split.names(rows),
            ids={i: renamed[i] for i in range(start, end) if i in renamed},
            dropped={i: (REASONS[choice.reasons[i]], choice.detail(i)) for i in dropped},
            judged={i: choice.judged[i] for i in range(start, end) if i in choice.judged},
            turns=turns[own],
            origins=chosen.origins[own],
            tasks=chosen.tasks[own],
            pairs=chosen.pairs[own],
            task_ids={
                i - first: renamed.get(row) or ledger.names(row).id for i, row in heirs_of.items()
            },
        )


def _renamed(ledger: Ledger, written: Mask) -> dict[int, str]:
    """A repeated id gets -2, -3 and so on: `grpo` and `eval` refuse a file in which one recurs."""
    keys, renamed, uses = ledger.rows["name"], {}, dict[int, int]()
    taken = np.sort(keys[written])
    for row, first in zip(*equal(np.flatnonzero(written), keys), strict=True):
        base = name = ledger.names(row).id
        while name == base or is_in(np.array([key_of(name)]), taken)[0]:
            uses[first] = uses.get(first, 1) + 1
            name = f"{base}-{uses[first]}"
        renamed[int(row)] = name
    return renamed


def move_originals(folder: Path, out: Path, count: int) -> None:
    """Out of the new folder, so that sharing the data does not share them."""
    written, target = folder / originals.SUFFIX, originals.originals_path(out)
    originals.check_originals_file(target)
    if count:
        written.replace(target)
    else:
        written.unlink()
        target.unlink(missing_ok=True)
