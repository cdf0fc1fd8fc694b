"""Whether the calls that a model made are the ones expected."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from stemloop.records import Json


def short_names(name: str) -> set[str]:
    """A tool's name without its server prefix. Dots and single underscores belong to the name."""
    cuts = [
        match.end() for match in re.finditer(r"::|__|^[\w.-]+[:/](?!:)|\b(?:server|mcp)-", name)
    ]
    # In notes-app-add_note the change of style shows where the server ends; in get-time none does.
    if styled := re.search(r"-([a-z0-9]+[_A-Z]\w*)$", name):
        cuts.append(styled.start(1))
    return {name[cut:] for cut in cuts if not re.match(r"(server|mcp)-", name[cut:])} - {""}


def resolve_tool_name(name: str, offered: Sequence[str]) -> str:
    """The offered tool that `name` means: itself, or the only one it is short for."""
    owners = {tool for tool in offered if name in short_names(tool)}
    return owners.pop() if name not in offered and len(owners) == 1 else name


def same(made: Any, wanted: Any, inner: Callable[[Any, Any], bool] | None = None) -> bool:
    """Equality of JSON values: 2 is 2.0, but not "2", and 1 is not true."""
    if isinstance(wanted, dict) and isinstance(made, dict):
        return made.keys() == wanted.keys() and all(same(made[k], wanted[k]) for k in wanted)
    if isinstance(wanted, list) and isinstance(made, list):
        return len(made) == len(wanted) and all(map(inner or same, made, wanted))
    if isinstance(made, bool) or isinstance(wanted, bool):
        return made is wanted
    if isinstance(made, float) and isinstance(wanted, float):
        return made == wanted or abs(made - wanted) <= 4 * math.ulp(wanted)
    return bool(made == wanted)


def accepts(made: Json, accepted: dict[str, list[Any]]) -> bool:
    """BFCL's labels: each key lists its accepted values, and "" lets it be left out."""
    return made.keys() <= accepted.keys() and all(
        any(_alternative(made[key], value) for value in values)
        if key in made
        else "" in values or not values
        for key, values in accepted.items()
    )


def _alternative(made: Any, wanted: Any) -> bool:
    listed = isinstance(wanted, dict) and all(isinstance(v, list) for v in wanted.values())
    if listed and isinstance(made, dict) and accepts(made, wanted):
        return True
    return same(made, wanted, _alternative)


def pair_up(made: list[Json], wanted: list[Json], fits: Callable[[Json, Json], bool]) -> bool:
    """Whether the calls can be matched one to one, in any order."""
    partner: dict[int, int] = {}

    def place(i: int, tried: set[int]) -> bool:
        for j, target in enumerate(wanted):
            if j not in tried and fits(made[i], target):
                tried.add(j)
                if j not in partner or place(partner[j], tried):
                    partner[j] = i
                    return True
        return False

    return len(made) == len(wanted) and all(place(i, set()) for i in range(len(made)))
