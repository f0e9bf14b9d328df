"""What a collection shows: suspects.csv, its sheets, and the held-out accuracy."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from collection.learn import one_hot
from collection.state import Opinion, State
from collection.table import Row
from common import rows_of
from methods.label_check import KEEP
from support import report, sheets, storage
from support.errors import Refusal

LIST = "suspects.csv"
HEADER = ["path", "label", "suggested", "confidence", "kept", "id", "group", "split", "ruled"]
HEADER += ["note", "issued_label", "issued_kept"]
REPORTS = [
    "suspects.png",
    "suspects-[0-9]*.png",
    "confusion.png",
    "confusion_val.png",
    *report.RESULTS.values(),
]


def ranked(state: State) -> list[tuple[Row, Opinion]]:
    """The rejected labels, the unchecked, the kept, and last the images that people left out."""
    listed = []
    for row in state.table.rows:
        opinion = state.opinions[row.id]
        if row.verdict is not None:
            opinion = opinion._replace(
                confidence=float(row.verdict), kept=row.verdict, unchecked=False
            )
        listed.append((row, opinion))

    def urgency(pair: tuple[Row, Opinion]) -> tuple[bool, bool, bool, float]:
        row, opinion = pair
        return row.verdict is False, opinion.kept, not opinion.unchecked, opinion.confidence

    return sorted(listed, key=urgency)


def list_rows(state: State) -> Iterator[list[str]]:
    yield HEADER
    holders = {row.path: row.id for row in state.table.rows}
    for row, opinion in ranked(state):
        path = row.path if holders[row.path] == row.id else f"{row.path} (an earlier file)"
        suggested = row.label if opinion.confidence >= KEEP else opinion.other
        note = "unchecked" if opinion.unchecked else ""
        kept = "yes" if opinion.kept else "no"
        ruled = "no" if row.verdict is None else "yes"
        seen = [path, row.label, suggested, f"{opinion.confidence:.6f}", kept]
        yield [*seen, row.id, row.group, row.split, ruled, note, row.label, kept]


def report_files(work: Path) -> list[Path]:
    return [path for pattern in REPORTS for path in work.glob(pattern)]


def draw_sheets(state: State) -> dict[str, int]:
    """Every rejected label, and the least believed of the kept. Gives the counts."""
    listed = [pair for pair in ranked(state) if pair[0].verdict is not False]
    rejected = sum(not opinion.kept for _, opinion in listed)
    unchecked = sum(opinion.unchecked for _, opinion in listed)
    wanted = rejected + min(unchecked, sheets.TILES) + sheets.NEAR_CUT
    count = max(wanted, sheets.TILES // 2)
    shown = list(enumerate(listed[:count], 2))  # with their lines in the list
    starts = range(0, len(shown), sheets.TILES)
    for number, start in enumerate(starts, 1):
        tiles = []
        for line, (row, opinion) in shown[start : start + sheets.TILES]:
            image = state.picture(row) if state.has_picture(row) else None
            tiles.append(sheets.Tile(image, line, row.label, opinion.other, opinion.kept))
        name = "suspects.png" if number == 1 else f"suspects-{number}.png"
        sheets.draw(tiles, f"Sheet {number} of {len(starts)} of the suspects", state.work / name)
    more = f" (and {len(starts) - 1} more sheets)" if len(starts) > 1 else ""
    print(
        f"\n{rejected} of {len(listed)} labels are rejected.",
        f"See {LIST} and suspects.png{more} in {state.work}",
    )
    if unchecked:
        print(f"{unchecked} more are kept unchecked, and come next in the list.")
    wrong = round(sum(1 - opinion.confidence for _, opinion in listed if not opinion.unchecked))
    if state.model["head"].get("overlap"):
        print("The classes overlap, so there is no estimate of how many labels are wrong.")
    else:
        print(f"About {wrong} wrong label(s) remain among those that nobody has ruled on.")
    return {"labels": len(listed), "rejected": rejected, "wrong": wrong}


def score(state: State, split: str) -> dict[str, Any]:
    rows = [row for row in state.table.rows if row.split == split and row.verdict is not False]
    rows = [row for row in rows if state.opinions[row.id].predicted]
    if not rows:
        return {}
    predictions = [state.opinions[row.id].predicted for row in rows]
    names = list(dict.fromkeys([*state.info["class_names"], *(row.label for row in rows)]))
    counts = one_hot([row.label for row in rows], names).T @ one_hot(predictions, names)
    results = report.show_classes(state.work, dict(enumerate(names)), counts.long(), split)

    totals = counts.sum(1)
    shares = 100 * counts.diagonal().double() / totals
    per_class = {k: float(shares[k]) for k in rows_of(totals > 0).tolist()}
    balanced = sum(per_class.values()) / len(per_class)
    right = results["accuracy"]["right"]
    accuracy = 100 * right / len(rows)
    print(f"\naccuracy {accuracy:.1f}: {right} of {len(rows)} {split} images")
    print(
        f"balanced accuracy {balanced:.1f}: the mean of {len(per_class)} classes, the smallest of "
        f"which has {int(totals[totals > 0].min())} image(s)"
    )
    if state.info["dataset"]["held_out"]:
        report.warn_of_held_out(grouped=all(row.group for row in rows))
    # All the classes are one task, so its FAA is the accuracy.
    return results | {
        "faa": accuracy,
        "balanced_accuracy": balanced,
        "per_class_accuracy": per_class,
    }


def show(state: State, split: str | None) -> None:
    scores = score(state, split or "test")
    if not scores and split:
        raise Refusal(f"{state.work} has no {split} images to score: try the other --split")
    if not scores:
        print("\nNo test image is left to score, so there is no accuracy.")
    about = {name: state.info[name] for name in ["dataset", "appended", "settings", "class_names"]}
    results = about | {"split": split or "test"} | scores | draw_sheets(state)
    storage.save(state.work / report.RESULTS[split or "test"], results)
