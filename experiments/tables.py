"""Turn a sweep's results into Markdown and CSV tables, and the paper's Figures 4 and 5.

    python -m experiments.tables runs/blood-small
    python -m experiments.tables runs/blood-small --against dscnl

Writes tables.md, a CSV for each table, faa.png and tasks.png. A cell is the mean over the seeds
found, with their standard deviation, and the paper's figure in brackets.
"""

import argparse
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from experiments.plan import BASELINES, RATES, SEARCHED, TABLES, Plan
from methods import METHODS
from support import figures, options, storage
from support.errors import Refusal, one_line_errors
from support.report import PAPER

DETAILED = 0.3  # the noise rate of the paper's Tables 3, 5, 7 and 9
SCALE = [name for name in options.SETTINGS if name not in [*options.DEFAULTS, "preset", "lr"]]
GAME = ["class_order", "tasks", "noise_type"]
CHARTED = TABLES["methods"].rows + TABLES["stronger"].rows
OTHERS = [("test", "other", "Other runs"), ("val", "validation", "Runs on the validation split")]

Result = dict[str, Any]  # a results.json
Runs = dict[tuple[str, float, str], dict[int, Result]]  # by variant, noise and split, then seed


class Cell(NamedTuple):
    values: list[float]  # one a seed
    paper: float | None = None

    def numbers(self) -> list[float | None]:
        mean = statistics.mean(self.values) if self.values else None
        spread = statistics.stdev(self.values) if len(self.values) > 1 else None
        return [mean, spread, len(self.values), self.paper]

    def text(self) -> str:
        ours = " ± ".join(f"{n:.1f}" for n in self.numbers()[:2] if n is not None)
        return (ours if self.paper is None else f"{ours} ({self.paper:.1f})").strip()


class Table(NamedTuple):
    name: str
    title: str
    header: list[str]
    rows: dict[str, list[Cell]]


def at(rows: Any, *keys: Any) -> Any:
    """rows[a][b]..., or None where the paper or a run has no such entry."""
    try:
        for key in keys:
            rows = rows[key]
    except (LookupError, TypeError):
        return None
    return rows


def tuned_rates(found: list[Result]) -> dict[str, float]:
    """The baselines that were tested at one learning rate only. It needs no place in their rows."""
    rates = defaultdict(set)
    for result in found:
        settings = result["settings"]
        if result["split"] == "test" and settings["method"] in BASELINES:
            rates[settings["method"]].add(settings["lr"])
    return {method: own.pop() for method, own in rates.items() if len(own) == 1}


class Results:
    """The finished runs in a folder, by variant ("dscnl --memory 200"), noise rate and split."""

    def __init__(self, folder: Path) -> None:
        files = {path: storage.load(path) for path in sorted(folder.glob("*/results*.json"))}
        files = {path: r for path, r in files.items() if "faa" in r}
        found = list(files.values())
        for path, r in files.items():
            if (method := r["settings"]["method"]) not in METHODS:
                raise Refusal(
                    f"{path.parent} is a run of {method}: move it, or restore that method"
                )
            r["settings"] = options.DEFAULTS | r["settings"]  # an old run lacks the later settings
        if not found:
            raise Refusal(f"{folder} holds no finished run: give the folder that the sweep made")
        if len({(r["dataset"]["md5"], r["settings"]["preset"]) for r in found}) > 1:
            raise Refusal(f"{folder} mixes datasets or presets: keep each in a folder of its own")
        first = found[0]["settings"]
        self.dataset = found[0]["dataset"]
        self.preset = first["preset"]
        self.tasks = len(first["tasks"])
        self.classes = len(first["class_order"])
        # What all the runs share, such as fewer epochs, heads the report and names no row.
        same = [name for name in SCALE if all(r["settings"][name] == first[name] for r in found)]
        self.shared = {name: first[name] for name in same}
        self.naming = [n for n in options.SETTINGS if n not in ["method", "preset", "seed", *same]]
        self.tuned = tuned_rates(found)
        self.validated = sorted({r["noise"] for r in found if r["split"] == "val"})  # noise rates
        self.runs: Runs = defaultdict(dict)
        places: dict[tuple[Any, ...], Path] = {}
        for path, r in files.items():
            key = self.row_of(r), r["noise"], r["split"]
            if (first_path := places.setdefault((*key, r["settings"]["seed"]), path)) != path:
                raise Refusal(
                    f"{first_path.parent} and {path.parent} have the same settings and seed: move "
                    "one to another folder, and compare the two folders with --against"
                )
            self.runs[key][r["settings"]["seed"]] = r

    def row_of(self, result: Result) -> str:
        names = self.naming
        if result["split"] == "test" and result["settings"]["method"] in self.tuned:
            names = [name for name in names if name != "lr"]
        return options.variant(METHODS, result["settings"], names)

    def name(self, row: str) -> str:
        """A row of the plan, less what is the default anyway, or what all the runs share."""
        typed = options.parse(METHODS, 1, None, ["-", "0", "--method", *row.split()]).typed
        settings = options.complete(METHODS, self.preset, typed)
        departs = [name for name in self.shared if settings.get(name) != self.shared[name]]
        if any(name in typed for name in departs):
            return row  # no run has that setting, so none goes by this name
        return options.variant(METHODS, settings, [name for name in self.naming if name in typed])

    def by_seed(self, row: str, noise: float, split: str = "test") -> dict[int, Result]:
        return self.runs.get((self.name(row), noise, split), {})

    def values(self, row: str, noise: float, *keys: Any, split: str = "test") -> list[Any]:
        runs = self.by_seed(row, noise, split).values()
        return [value for run in runs if (value := at(run, *keys)) is not None]

    def cell(self, row: str, noise: float, measure: str = "faa", split: str = "test") -> Cell:
        column = PAPER["noise"].index(noise) if noise in PAPER["noise"] else None
        paper = at(PAPER, self.dataset["name"], measure, row, column)
        return Cell(
            self.values(row, noise, measure, split=split), paper if split == "test" else None
        )

    def detail(self, name: str) -> Any:
        return PAPER["details"].get(f"{self.dataset['name']} {name}")


def faa_table(results: Results, name: str, plan: Plan) -> Table:
    cells = {
        row: [results.cell(row, rate, split=plan.split) for rate in plan.rates] for row in plan.rows
    }
    return Table(name, plan.title, ["FAA at noise", *map(str, plan.rates)], cells)


def lr_table(results: Results) -> Table:
    """A row for each method and noise, and a column for each learning rate."""
    cells = {
        f"{method}, noise {noise:g}": [
            results.cell(f"{method} --lr {lr}", noise, split="val") for lr in SEARCHED
        ]
        for method in BASELINES
        for noise in results.validated
    }
    return Table("lr", TABLES["lr"].title, ["FAA at learning rate", *map(str, SEARCHED)], cells)


def faa_tables(results: Results) -> Iterator[Table]:
    """The named tables, and for each split one of the runs that are in none of them."""
    left = set(results.runs)
    for name, plan in TABLES.items():
        rates = plan.rates
        if plan.shows_any_rate:
            rates = sorted({*rates, *(noise for _, noise, _ in results.runs)})
        if name == "lr":
            rates = results.validated
            yield lr_table(results)
        else:
            yield faa_table(results, name, plan._replace(rates=rates))
        left -= {(results.name(row), rate, plan.split) for row in plan.rows for rate in rates}

    for split, name, title in OTHERS:
        rows = sorted({row for row, _, own in left if own == split})
        rates = sorted({noise for _, noise, own in left if own == split})
        yield faa_table(results, name, Plan(title, rates, rows, split))


def filter_table(results: Results) -> Table:
    rows = {}
    for method in "dscnl", "plus", "frozen":
        for measure in "purity", "recall":
            rows[f"{method}, {measure}"] = [
                results.cell(method, r, f"filter_{measure}") for r in RATES
            ]
        errors = [
            [
                100 * statistics.mean(abs(t["estimated_noise"] - t["true_noise"]) for t in tasks)
                for tasks in results.values(method, rate, "filter")
            ]
            for rate in RATES
        ]
        rows[f"{method}, error of the noise estimate"] = list(map(Cell, errors))
    for task in range(results.tasks):
        rows[f"dscnl, purity in task {task + 1}"] = [
            Cell(
                results.values("dscnl", rate, "filter", task, "purity"),
                at(results.detail("filter purity"), str(rate), task),
            )
            for rate in RATES
        ]
    return Table("filter", "The filter (Table 6)", ["at noise", *map(str, RATES)], rows)


def matrix_rows(
    results: Results, rows: list[str], key: str, paper: Any, width: int
) -> dict[str, list[Cell]]:
    return {
        f"{row}, after task {task + 1}": [
            Cell(results.values(row, DETAILED, key, task, k), at(paper, row, task, k))
            for k in range(width)
        ]
        for row in rows
        for task in range(results.tasks)
    }


def all_tables(results: Results) -> list[Table]:
    """Every table that has a measured cell."""
    tasks, classes = results.tasks, results.classes
    rows = TABLES["methods"].rows + TABLES["sampler"].rows[:-1]
    accuracy = Table(
        "accuracy",
        f"Accuracy after each task at noise {DETAILED} (Tables 3, 5 and 9)",
        ["on task", *(str(task + 1) for task in range(tasks))],
        matrix_rows(
            results, rows, "accuracy_matrix", results.detail(f"accuracy at {DETAILED}"), tasks
        ),
    )
    paper = results.detail(f"memory purity at {DETAILED}")
    purity = Table(
        "memory-purity",
        f"The memory's purity at noise {DETAILED} (Table 7)",
        ["class", *map(str, range(classes))],
        matrix_rows(results, ["dscnl"], "memory_purity_matrix", paper, classes),
    )
    tables = [*faa_tables(results), filter_table(results), purity, accuracy]
    return [t for t in tables if any(cell.values for row in t.rows.values() for cell in row)]


def game(result: Result) -> list[Any]:
    """What two runs must share for their FAAs to be paired."""
    return [result["dataset"]["md5"], *(result["settings"][name] for name in GAME)]


def comparison(ours: Runs, theirs: Runs, names: list[str]) -> Table:
    """Seed by seed, each run beside its namesake or, if it has none, beside each of theirs."""
    rows = {}
    for key, new in sorted(ours.items()):
        variant, noise, split = key
        partners = [key] if key in theirs else [other for other in theirs if other[1:] == key[1:]]
        for partner in sorted(partners):
            old = theirs[partner]
            seeds = [seed for seed in new if seed in old and game(new[seed]) == game(old[seed])]
            after = [new[seed]["faa"] for seed in seeds]
            before = [old[seed]["faa"] for seed in seeds]
            gains = [a - b for a, b in zip(after, before, strict=True)]
            pair = variant if partner == key else f"{variant} against {partner[0]}"
            if seeds:
                rows[f"{pair}, noise {noise}, {split} split"] = [*map(Cell, [after, before, gains])]
    if not rows:
        raise Refusal(f"no run pairs with one of {names[1]}: run both on the same data and seeds")
    return Table("comparison", "Seed by seed", ["FAA", *names, "difference"], rows)


def compare(folder: Path, against: str) -> Table:
    """With another folder's runs, or with this folder's runs of one method."""
    runs = Results(folder).runs
    if against not in METHODS:
        return comparison(runs, Results(Path(against)).runs, [str(folder), against])
    theirs = {key: runs[key] for key in runs if key[0].split()[0] == against}
    if any(key[0] == against for key in theirs):  # its own variants are then set against it too
        theirs = {key: runs[key] for key in runs if key[0] == against}
    ours = {key: runs[key] for key in runs if key not in theirs}
    return comparison(ours, theirs, ["this row", against])


def as_markdown(rows: list[list[str]]) -> str:
    """Unpadded, so that a page's table changes only where its figures do."""
    header, *rest = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rest])


def publish(path: Path, rows: list[list[str]]) -> None:
    storage.save(path, rows)
    print(as_markdown(rows), f"wrote {path}", sep="\n\n")


def markdown(table: Table) -> str:
    """Rows and columns with nothing measured are left out."""
    rows = {name: cells for name, cells in table.rows.items() if any(c.values for c in cells)}
    used = [k for k in range(len(table.header) - 1) if any(c[k].values for c in rows.values())]
    body = [[name, *(cells[k].text() for k in used)] for name, cells in rows.items()]
    return as_markdown([[table.header[0], *(table.header[k + 1] for k in used)], *body])


def csv_rows(table: Table) -> Iterator[list[Any]]:
    yield ["row", table.header[0], "mean", "std", "seeds", "paper"]
    for name, cells in table.rows.items():
        for column, cell in zip(table.header[1:], cells, strict=True):
            yield [name, column, *cell.numbers()]


def faa_chart(results: Results) -> Figure:
    figure = Figure((7.5, 4.2), layout="tight")
    axes = figure.add_subplot(xlabel="noise rate", ylabel="FAA (%)", ylim=(0, 100), xticks=RATES)
    for index, method in enumerate(CHARTED):
        cells = {rate: results.cell(method, rate).numbers() for rate in RATES}
        if known := {rate: cell for rate, cell in cells.items() if cell[0] is not None}:
            means, spreads = ([cell[k] or 0 for cell in known.values()] for k in (0, 1))
            width = 2.5 if method in ("dscnl", "plus") else 1
            axes.errorbar(
                list(known), means, spreads, marker=".", c=f"C{index}", lw=width, label=method
            )
    if paper := at(PAPER, results.dataset["name"], "faa", "dscnl"):
        axes.plot(PAPER["noise"], paper, "k--", linewidth=1, label="DSCNL in the paper")
    axes.grid(alpha=0.3)
    if axes.has_data():
        axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def tasks_chart(results: Results) -> Figure:
    """Figure 4 for blood, and Figure 5 for path: the average accuracy after each task."""
    figure = Figure((10, 6), layout="constrained")
    after = range(1, results.tasks + 1)
    lines = {}
    for panel, rate in enumerate(RATES, 1):
        axes = figure.add_subplot(2, 3, panel, title=f"noise {rate}", ylim=(0, 100), xticks=after)
        for index, method in enumerate(CHARTED):
            if matrices := results.values(method, rate, "accuracy_matrix"):
                rows = [
                    [v for m in matrices for v in m[task - 1] if v is not None] for task in after
                ]
                means = [statistics.mean(row) if row else math.nan for row in rows]
                (lines[method],) = axes.plot(after, means, ".-", color=f"C{index}")
        axes.grid(alpha=0.3)
    figure.legend(lines.values(), lines, frameon=False, loc="outside right center")
    figure.supxlabel("after task")
    figure.supylabel("average accuracy (%)")
    return figure


def main() -> None:
    parser = options.Parser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds a folder for each run")
    parser.add_argument("--out", type=Path, help="where to write (the folder's tables/)")
    parser.add_argument("--against", help="only compare with this method, or this folder")
    args = parser.parse_args()
    if args.against:
        print(markdown(compare(args.folder, args.against)))
        return
    results = Results(args.folder)
    out = args.out or args.folder / "tables"
    out.mkdir(parents=True, exist_ok=True)
    usual = options.PRESETS[results.preset]
    unusual = options.spell({n: v for n, v in results.shared.items() if usual.get(n, v) != v})
    origin = " (not the official file)" if results.dataset["official"] is False else ""
    parts = [" ".join([f"# {results.dataset['name']}{origin}, {results.preset} preset", *unusual])]
    if results.tuned:
        rates = ", ".join(f"{method} {lr}" for method, lr in results.tuned.items())
        parts.append(f"The baselines' learning rates: {rates}.")
    for table in all_tables(results):
        parts += [f"## {table.title}", markdown(table)]
        storage.save(out / f"{table.name}.csv", csv_rows(table))
    (out / "tables.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    figures.save(faa_chart(results), out / "faa.png")
    figures.save(tasks_chart(results), out / "tasks.png")
    print(*parts, f"wrote {out}", sep="\n\n")


if __name__ == "__main__":
    with one_line_errors(5):
        main()
