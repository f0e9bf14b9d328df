"""What the commands do to a collection.

source -> merge into the table -> features of the new rows -> check every label -> model, list

Stage 01 does all of that at once, so the other stages have only to show it and to predict.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

from collection import learn, review, source, state, table
from collection.merge import merge
from collection.state import State
from folders import datasets, intake, predict, splits
from methods import METHODS, backbones, pretrained
from methods.kit import KIT
from support import devices, ledger, options, storage
from support.errors import Refusal


def commit(now: State, obsolete: list[Path]) -> None:
    work, written = now.work, now.info["written"]
    shown = {work / state.picture_name(row.checksum) for row in now.table.rows}
    obsolete = [*obsolete, *state.pictures(work) - shown, *review.report_files(work)]
    with storage.together(work, obsolete) as drafts:
        storage.save(drafts / review.LIST, review.list_rows(now))
        now.info["written"] = {review.LIST: storage.md5(drafts / review.LIST)}
        state.save(now, drafts)
        storage.keep_if_edited(
            work / review.LIST, written.get(review.LIST), *now.info["written"].values()
        )


def begin(args: argparse.Namespace, old: dict[str, Any], device: torch.device) -> State:
    """An empty collection, with no network yet."""
    intake.check_nothing_was_appended(args, old)
    settings = intake.choose_settings(args, KIT, {}, device)
    settings["any_orientation"] = bool(args.any_orientation)
    options.check(METHODS, settings, classes=2)
    info = {
        "program": "dscnl",
        "format": ledger.FORMAT,
        "collection": True,
        "dataset": {"name": options.dataset_name(args.dataset), "held_out": False},
        "appended": [],
        "channels": 3,
        "white": 0,
        "class_names": [],
        "settings": settings,
        "device": args.device,
        "written": old.get("written", {}),
    }
    return State(args.work, info, {})


def check_settings(args: argparse.Namespace, now: State) -> None:
    settings = now.info["settings"]
    if changed := options.changed(args, settings):
        raise Refusal(
            f"{args.work} keeps its settings: leave out {options.flag(changed[0])}, or choose "
            "another --work"
        )
    if args.pretrained and pretrained.has_changed(
        settings, now.info["channels"], now.model["network"]
    ):
        raise Refusal(
            f"{args.work} has other weights than {settings['pretrained']} now has: choose "
            "another --work"
        )


def take_back(now: State, path: Path | None) -> None:
    """Undo the last append. If a source is named, it must be that append's."""
    if not now.change:
        raise Refusal(f"{now.work} has no append to take back: only the last is kept, until undone")
    if path and str(path) != now.change.source:
        raise Refusal(
            f"that would drop the last append, of {now.change.source}, with its "
            f"{len(now.change.added)} new image(s) and {len(now.change.before.rows)} changed "
            f"row(s): use --append alone to add {path.name}, or --undo alone to drop that"
        )
    print(f"taking back the append of {now.change.source}. Images that it removed stay removed")
    now.table = table.undo(now.table, now.change)
    now.change = None
    now.info["appended"].pop()


def check_new_classes(before: table.Table, after: table.Table) -> None:
    taught = {row.label for row in after.rows if row.split == "train"} | set(after.summed)
    if untaught := after.names() - before.names() - taught:
        raise Refusal(
            f"the class {min(untaught)!r} has no training image: add some, or mend its name"
        )


def note_doubts(before: table.Table, after: table.Table) -> None:
    old = {row.id: row for row in before.rows}
    new = {row.checksum for row in after.rows if row.id not in old}
    rows = [row for row in after.rows if row.checksum in new]
    checksums = [row.checksum for row in rows]
    paths = [row.path for row in rows]
    splits.note_copies(checksums, [row.label for row in rows], paths, "two classes")
    sides = [row.split == "train" for row in rows]
    splits.note_copies(checksums, sides, paths, "training and held out too")
    if mixed := splits.on_both_sides([(r.checksum, r.group, r.split) for r in after.rows]):
        print(
            f"note: {len(mixed)} group(s) were split before the run knew of them, so its accuracy "
            "is optimistic: a new run from the table keeps them together"
        )
    verdicts = {(row.id, row.verdict) for row in after.rows}
    if lost := sum(row.summed and (row.id, row.verdict) not in verdicts for row in before.rows):
        print(f"note: {lost} change(s) cannot reach the model: those images' features are gone")


def take_source(args: argparse.Namespace, now: State, first: bool) -> set[str]:
    """Merge the command's source into the state. Gives the new images whose split we chose."""
    path = datasets.own_files(args.dataset)
    if not path or args.noise:
        raise Refusal(
            f"{args.work} is a collection, which takes a folder or a table at noise 0: give one, "
            "or choose another --work"
        )
    if args.append and args.overwrite and now.change:
        take_back(now, path)
    before = now.table
    found = source.read(path, now, first)
    rejected = {row.id for row, opinion in review.ranked(now) if not opinion.kept}
    now.table, report = merge(before, found, rejected)
    moves_only = all(change.startswith("found") for change in report.changes)
    if not (first or args.append or moves_only):
        raise Refusal(
            f"{args.work} holds other images or labels: --append the changes, choose another "
            "--work, or --overwrite a run to which nothing was appended"
        )
    check_new_classes(before, now.table)
    for note in report.notes:
        print(f"note: {note}")
    note_doubts(before, now.table)
    print("; ".join(report.changes) or f"{args.work} already has all that {args.dataset} says")

    free = set[str]()
    if not any(entry.split == "test" for entry in found.entries):
        known = {row.id for row in before.rows}
        free = {row.id for row in now.table.rows if row.split != "val"} - known
    now.info["dataset"]["held_out"] |= bool(free)
    if args.append and now.table != before:
        now.change = table.difference(found.name, before, now.table)
        now.info["appended"].append({"name": options.dataset_name(args.dataset)})
    return free


def update(args: argparse.Namespace, info: dict[str, Any]) -> State:
    """Stage 01: start, repeat, append or undo."""
    device = devices.pick(args.device or info.get("device"))
    first = not info or (args.overwrite and not args.append and not args.undo)
    now = begin(args, info, device) if first else state.load(args.work, info)
    if not first:
        check_settings(args, now)
    stored = now.table, now.change
    free = set[str]()
    if args.undo:
        take_back(now, datasets.own_files(args.dataset) if args.dataset else None)
    else:
        free = take_source(args, now, first)
    if (now.table, now.change) == stored:
        return now

    if first:
        learn.classes_of(now, [row for row in now.table.rows if row.trains])  # before a download
        weights = pretrained.load_weights(now.info["settings"], now.info["channels"])
        now.model["network"] = backbones.as_network(
            weights, now.info["settings"]["any_orientation"]
        )
    learn.learn(now, device, free)
    was_experiment = info and "collection" not in info
    commit(now, ledger.Ledger(args.work, info, METHODS).give_up() if was_experiment else [])
    return now


def main(stage: int, args: argparse.Namespace, info: dict[str, Any]) -> None:
    split = getattr(args, "split", None)
    if stage == 1:
        review.show(update(args, info), split)
    elif stage == 5 and args.predict:
        model = storage.load(args.work / state.MODEL) | predict.reading(info)
        predict.predict(model, args.predict, args.work, devices.pick(args.device or info["device"]))
    elif stage == 5 and not args.run_all:
        now = state.load(args.work, info)
        if not (args.work / review.LIST).exists():
            storage.save(args.work / review.LIST, review.list_rows(now))
        review.show(now, split)
    elif not args.run_all:
        if changed := options.changed(args, info["settings"]):
            flag = options.flag(changed[0])
            raise Refusal(f"a collection keeps its settings: give {flag} to stage 01 of a new run")
        print(f"{args.work} is a collection, so stage 01 has checked its labels and made its model")


def hand_over(work: Path, info: dict[str, Any]) -> None:
    """An experiment has replaced this collection. Its model serves until that has its own."""
    model = work / state.MODEL
    obsolete = [model, work / "table.json", work / "features.npy", work / "near.npy"]
    obsolete += state.pictures(work)
    with storage.together(work, obsolete + review.report_files(work)) as drafts:
        if model.exists():
            storage.save(drafts / ledger.PREVIOUS, storage.load(model) | predict.reading(info))
