"""Handling input that was redacted before: curated rows, or traces of curated tasks."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from stemloop.data.curate.chat import Chat
from stemloop.errors import InputError
from stemloop.formats import originals
from stemloop.formats.json_stream import read_json_records
from stemloop.utils.files import read_json


class EarlierSurrogates:
    """Finds their original values. `tasks` is the file of tasks that the traces answered."""

    def __init__(self, source: str, tasks: str | None, wanted: bool) -> None:
        self.source, self.wanted = Path(source).expanduser().resolve(), wanted
        self.tasks = Path(tasks).expanduser() if tasks else _evaluated_tasks(self.source.parent)

    def link(self, chat: Chat) -> Chat:
        """Set `chat.originals` to the real values behind its surrogates."""
        keys = [fields.pop(originals.ORIGINALS_KEY, None) for fields in (chat.meta, chat.extra)]
        if not self.wanted:
            return chat
        if key := keys[0] or keys[1] or (chat.task_id and self._keys.get(chat.task_id)):
            if (swaps := self._swaps.get(str(key))) is None:
                raise InputError(
                    f"{chat.where} holds stand-ins, which tools can't look up. Copy the "
                    f"{originals.SUFFIX} file that curate wrote with them to "
                    f"{originals.originals_path(self.source)} or, if no tool needs the real "
                    "values, pass --no-originals"
                )
            chat.originals = list(swaps)
        return chat

    @cached_property
    def _keys(self) -> dict[str, str]:
        """The originals key of each task, by id."""
        if not (self.tasks and self.tasks.suffix == ".jsonl" and self.tasks.is_file()):
            return {}
        rows = (
            row.value for row in read_json_records(str(self.tasks)) if isinstance(row.value, dict)
        )
        return {
            str(row.get("id")): row[originals.ORIGINALS_KEY]
            for row in rows
            if originals.ORIGINALS_KEY in row
        }

    @cached_property
    def _swaps(self) -> dict[str, tuple[originals.Swap, ...]]:
        return (
            originals.read_originals(self.tasks) if self.tasks else {}
        ) | originals.read_originals(self.source)


def _evaluated_tasks(folder: Path) -> Path | None:
    """If the folder holds an evaluation, the path of its tasks."""
    with suppress(InputError, OSError, KeyError, TypeError):
        summary = read_json(folder / "summary.json")
        return Path(folder, summary["grader"]["cwd"], Path(summary["data"]["name"]).expanduser())
    return None
