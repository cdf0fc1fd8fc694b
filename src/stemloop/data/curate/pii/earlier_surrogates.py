"""Handling input that was redacted before: curated rows, or traces of curated tasks."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from stemloop.data.curate.chat import Chat
from stemloop.errors import InputError
from stemloop.formats.json_stream import read_json_records
from stemloop.formats.originals import ORIGINALS_KEY, Swap, missing_originals, read_originals
from stemloop.utils.files import read_json


class EarlierSurrogates:
    """Finds their original values. `tasks` is the file of tasks that the traces answered."""

    def __init__(self, source: str, tasks: str | None, wanted: bool) -> None:
        self.source, self.wanted = Path(source).expanduser().resolve(), wanted
        self.tasks = Path(tasks).expanduser() if tasks else _evaluated_tasks(self.source.parent)

    def link(self, chat: Chat) -> Chat:
        """Set `chat.originals` to the real values behind its surrogates."""
        keys = [fields.pop(ORIGINALS_KEY, None) for fields in (chat.meta, chat.extra)]
        if not self.wanted:
            return chat
        if key := keys[0] or keys[1] or (chat.task_id and self._keys.get(chat.task_id)):
            if (swaps := self._swaps.get(str(key))) is None:
                raise missing_originals(chat.where, self.source, "pass --no-originals")
            chat.originals = list(swaps)
        return chat

    @cached_property
    def _keys(self) -> dict[str, str]:
        """The originals key of each task, by id."""
        if not (self.tasks and self.tasks.suffix == ".jsonl" and self.tasks.is_file()):
            return {}
        rows = (r.value for r in read_json_records(str(self.tasks)) if isinstance(r.value, dict))
        return {str(row.get("id")): row[ORIGINALS_KEY] for row in rows if ORIGINALS_KEY in row}

    @cached_property
    def _swaps(self) -> dict[str, tuple[Swap, ...]]:
        return (read_originals(self.tasks) if self.tasks else {}) | read_originals(self.source)


def _evaluated_tasks(folder: Path) -> Path | None:
    """If the folder holds an evaluation, the path of its tasks."""
    with suppress(InputError, OSError, KeyError, TypeError):
        summary = read_json(folder / "summary.json")
        return Path(folder, summary["grader"]["cwd"], Path(summary["data"]["name"]).expanduser())
    return None
