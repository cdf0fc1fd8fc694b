"""The counts in `report.json`."""

from collections import Counter

import numpy as np

from stemloop.data.curate.choose_tasks import TaskChoice
from stemloop.data.curate.dedup import among
from stemloop.data.curate.features import CODES, COPIES, Table, counted, has
from stemloop.data.curate.split import Split
from stemloop.data.curate.tasks import ORIGINS
from stemloop.data.curate.write_output import FORMAT
from stemloop.records import Json

SIDES = ("train", "test")


def report_of(chosen: TaskChoice, split: Split, written: Counter[str]) -> Json:
    choice, turns = chosen.choice, chosen.turns
    read, kept, learned = len(choice.kept), int(choice.kept.sum()), choice.learned
    sizes = np.bincount(split.clusters[choice.kept], minlength=1)
    rated = among(read, turns["row"][learned & turns["approved"]])
    # A reply with no fault of its own went with its row.
    masks = np.where(turns["mask"] == 0, choice.reasons[turns["row"]], turns["mask"])
    corrections = choice.rows["correction"] & ~choice.replaced
    return {
        "format": FORMAT,
        "kind": "curate",
        "read": read,
        "kept": kept,
        "dropped": read - kept,
        "unrated": int((choice.kept & ~rated).sum()),
        "clusters": {"count": int((sizes > 0).sum()), "largest": int(sizes.max())},
        "reasons": counted(choice.reasons),
        "funnel": choice.funnel,
        "redactions": dict(sorted(choice.ledger.redactions.items())),
        **{name: written[name] for name in (*SIDES, "originals")},
        "turns": {
            "learned": _by_origin(chosen.origins[learned]),
            "masked": counted(masks[masks != CODES["no_reply"]]),
        },
        "corrections": {
            "found": int(corrections.sum()),
            "added": int((choice.rows["host"] > 0).sum()),
            "learned": int((corrections & (choice.kept | has(choice.reasons, *COPIES))).sum()),
        },
        "preferences": {side: written[f"{side}_preferences"] for side in SIDES},
        "tasks": _tasks(chosen, split, written),
    }


def _tasks(chosen: TaskChoice, split: Split, written: Counter[str]) -> Json:
    rows = chosen.row[chosen.tasks]
    held_out = split.test[rows[~chosen.choice.kept[rows]]]
    return {side: written[f"{side}_tasks"] for side in SIDES} | {
        "from_dropped": {"train": int((~held_out).sum()), "test": int(held_out.sum())},
        "follow_ups": written["follow_ups"],
        "label_origins": _by_origin(chosen.origins[chosen.tasks]),
        "unlabelled": written["unlabelled"],
        "left_out": dict(+chosen.left_out),
    }


def _by_origin(origins: Table) -> dict[str, int]:
    counts = zip(ORIGINS, np.bincount(origins).tolist(), strict=False)
    return {origin: count for origin, count in reversed(list(counts)) if count}
