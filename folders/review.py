"""A task's labels for a person to review: the rows of suspects.csv."""

from torch import Tensor

from support.workdir import Run


def suspects(run: Run, task: int, confidence: Tensor, clean: Tensor) -> list[list[str]]:
    """Every training image, the least believed first."""
    names = [run.info["class_names"][label] for label in run.labels(task).tolist()]
    paths = [f"images.npy[{row}]" for row in range(len(names))]
    if run.has(task, "paths.json"):
        paths = run.load(task, "paths.json")
    rows = zip(paths, names, confidence.tolist(), clean.tolist(), strict=True)
    return [["path", "label", "confidence", "kept"]] + [
        [path, name, f"{p:.6f}", "yes" if kept else "no"]
        for path, name, p, kept in sorted(rows, key=lambda row: row[2])
    ]


def report_task(run: Run, task: int) -> None:
    """Add the list and the estimated noise to what a filter has saved, and say what it kept."""
    clean = run.clean(task)
    kept = int(clean.sum())
    confidence = (
        run.load(task, "confidence.npy") if run.is_drafted(task, "confidence.npy") else clean
    )
    run.save(task, "suspects.csv", suspects(run, task, confidence.float(), clean))

    fitted = (
        run.load(task, "filter.json") if run.is_drafted(task, "filter.json") else {"mixtures": []}
    )
    noise = 1 - kept / len(clean) if run.settings["filter"] else None
    run.save(task, "filter.json", {"estimated_noise": noise} | fitted)
    for k in fitted.get("unlearnt", []):
        name = run.info["class_names"][run.classes(task)[k]]
        print(f"task {task}: the expert did not learn {name!r}, so all its labels are kept")
    print(f"task {task}: kept {kept} of {len(clean)} images ({kept / len(clean):.1%})")


def follow_renames(run: Run, task: int, paths: dict[str, list[str]]) -> None:
    """The same images have other names, or lie elsewhere. paths is by the file that lists them."""
    renamed = [
        name for name in paths if run.has(task, name) and run.load(task, name) != paths[name]
    ]
    if not renamed:
        return
    for name in renamed:
        run.save(task, name, paths[name])
        run.publish([f"task{task}/{name}"])
    if run.has(task, "labels.npy", "confidence.npy", "clean.npy"):
        rows = suspects(run, task, run.load(task, "confidence.npy"), run.clean(task))
        run.save(task, "suspects.csv", rows)
        run.set_aside(f"task{task}/suspects.csv")
        run.publish([f"task{task}/suspects.csv"])
    run.save_info()
    print(f"task {task}: its files were renamed or moved, and the run now has their new names")
