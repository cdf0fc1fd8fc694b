"""A cache of a judge's scores, keyed by the hash of the request. It stores no text."""

import json
import logging
import os
from pathlib import Path
from typing import Literal

from stemloop.errors import InputError, first_line
from stemloop.utils import files

log = logging.getLogger("stemloop")

FORMAT = 1


class VerdictCache:
    def __init__(self, folder: str | Path | Literal[False] | None) -> None:
        """With None the folder is under ~/.cache, and with False scores stay in memory."""
        self._known: dict[str, list[float]] = {}
        self._warned = False
        self._folder: Path | None = None
        if folder is None:
            home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
            self._folder = Path(home, "stemloop", "judge")
        elif folder is not False:
            if not isinstance(folder, str | Path) or Path(folder).expanduser().is_file():
                raise InputError(f"the judge's cache must be a folder or False, not {folder}")
            self._folder = Path(folder).expanduser()
            files.check_writable(self._folder, folder=True)

    def get(self, key: str) -> list[float] | None:
        if key in self._known or self._folder is None:
            return self._known.get(key)
        try:
            entry = json.loads((self._folder / f"{key}.json").read_bytes())
            return [float(x) for x in entry["scores"]] if entry["format"] == FORMAT else None
        except (OSError, ValueError, LookupError, TypeError):
            return None  # missing or damaged, so the judge is asked again

    def put(self, key: str, scores: list[float]) -> None:
        if self._known.get(key) == scores:  # from another caller that shared the request
            return
        self._known[key] = scores
        try:
            if self._folder:
                # Private, since a file's name can confirm a guess at the text that was graded.
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                files.write_json(self._folder / f"{key}.json", {"format": FORMAT, "scores": scores})
        except OSError as error:  # a verdict that was paid for is still good
            if not self._warned:
                log.warning("the judge's cache can't be written: %s", first_line(error))
            self._warned = True
