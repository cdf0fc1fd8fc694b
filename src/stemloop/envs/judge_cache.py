"""A judge's scores by the hash of their request: in memory and, if asked for, in a folder."""

import json
import logging
from pathlib import Path

from stemloop.errors import InputError, first_line
from stemloop.store import files

log = logging.getLogger("stemloop")

FORMAT = 1


class Cache:
    def __init__(self, folder: str | Path | None) -> None:
        self._folder = None if folder is None else Path(folder).expanduser()
        self._known: dict[str, list[float]] = {}
        self._warned = False
        if self._folder and self._folder.is_file():
            raise InputError(f"the judge's cache must be a folder, but {folder} is a file")
        if self._folder:
            files.check_writable(self._folder, folder=True)

    def get(self, key: str) -> list[float] | None:
        if key in self._known or self._folder is None:
            return self._known.get(key)
        try:
            entry = json.loads((self._folder / f"{key}.json").read_bytes())
            return [float(x) for x in entry["scores"]] if entry["format"] == FORMAT else None
        except (OSError, ValueError, LookupError, TypeError):
            return None  # missing or damaged: it is asked again

    def put(self, key: str, scores: list[float]) -> None:
        if self._known.get(key) == scores:  # from another caller that shared the request
            return
        self._known[key] = scores
        try:
            if self._folder:
                files.write_json(self._folder / f"{key}.json", {"format": FORMAT, "scores": scores})
        except OSError as error:  # a verdict that was paid for is still good
            if not self._warned:
                log.warning("the judge's cache can't be written: %s", first_line(error))
            self._warned = True
