"""Gathers the results of runs into tables beside the paper's, as JSON and as Markdown."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

from ..checkpoint.records import RunRecord
from ..engine.run_record import RECORD_NAME
from ..errors import ConfigError, DataError
from ..fileio import (
    PathLike,
    atomic_write,
    check_overwrite,
    expands_home,
    json_matching,
    output_file,
    path_list,
    write_json,
)
from . import recipes
from .sizes import backbone_size

PAPER_RESULTS = Path(__file__).with_name("paper_results.json")
LEGEND = "Each cell is **ours** / the paper's / the difference."
_SIZE_LEGEND = "A dash means that the paper has no figure. Sizes are the backbone's, at 224x224."
_OTHER_RUNS = "other"
_MAIN_METRICS = {"accuracy/top1": 1, "coco/bbox_mAP": 100, "coco/segm_mAP": 100, "mIoU": 1}
_TITLES = {
    "classification": "ImageNet-1K",
    "robustness": "Robustness (lower mCE is better)",
    "dense": "Mask R-CNN on COCO, and Semantic FPN on ADE20K",
    "retrieval": "Visible-infrared retrieval with AGW",
    "maskrcnn_3x": "Mask R-CNN on COCO, 3x with multi-scale training",
    "retinanet": "RetinaNet on COCO",
    "cascade": "Cascade Mask R-CNN on COCO, 3x with multi-scale training",
    "upernet": "UperNet on ADE20K",
    _OTHER_RUNS: "Other finished runs",
    "latency": "Backbone latency at 512x512 (the paper's is on a 2080 Ti, at an unstated batch)",
}


_WEIGHTS_TITLES = {"starter": "the starter weights", "distilled": "distilled weights"}


def _title(table: str) -> str:
    base, _, weights = table.rpartition("_")
    if weights in _WEIGHTS_TITLES:
        return f"{_TITLES[base]}, from {_WEIGHTS_TITLES[weights]} (the paper's is from ImageNet)"
    return _TITLES[table]


def _coco_columns(table: str, *kinds: str) -> tuple[str, int, dict[str, str]]:
    columns = {}
    for kind in kinds:
        metric = {"box": "coco/bbox_mAP", "mask": "coco/segm_mAP"}[kind]
        columns[f"{kind} AP"] = metric
        columns[f"{kind} AP50"] = f"{metric}_50"
        columns[f"{kind} AP75"] = f"{metric}_75"
    return table, 100, columns


def _retrieval_columns(titles: dict[str, str]) -> tuple[str, int, dict[str, str]]:
    columns = {f"{titles[p]} {name}": f"{p}/{name}" for p in titles for name in ("rank-1", "mAP")}
    return "retrieval", 1, columns


# For each recipe: its table, the factor that converts to per cent, and each column's metric.
_COLUMNS = {
    recipes.IMAGENET.name: ("classification", 1, {"top-1": "accuracy/top1"}),
    recipes.DISTILLED.name: ("classification", 1, {"top-1, distilled": "accuracy/top1"}),
    recipes.MASK_RCNN.name: _coco_columns("dense", "box", "mask"),
    recipes.MASK_RCNN_3X.name: _coco_columns("maskrcnn_3x", "box", "mask"),
    recipes.RETINANET.name: _coco_columns("retinanet", "box"),
    recipes.CASCADE.name: _coco_columns("cascade", "box", "mask"),
    recipes.UPERNET.name: ("upernet", 1, {"mIoU": "mIoU"}),
    recipes.SEMANTIC_FPN.name: ("dense", 1, {"mIoU": "mIoU"}),
    recipes.SYSU.name: _retrieval_columns({"sysu_all": "SYSU all", "sysu_indoor": "SYSU indoor"}),
    recipes.LLCM.name: _retrieval_columns(
        {"llcm_vis_to_ir": "LLCM VIS to IR", "llcm_ir_to_vis": "LLCM IR to VIS"}
    ),
}


def _paper_results() -> dict[str, Any]:
    return json.loads(PAPER_RESULTS.read_text("utf-8"))


def _empty_cell(paper: float | None) -> dict[str, Any]:
    return {"paper": paper, "ours": None, "difference": None, "source": None, "departures": {}}


def empty_tables() -> dict[str, dict[str, dict[str, dict[str, Any]]]]:
    """Return an unfilled cell for each of the paper's results, by table, row and column."""
    tables: dict[str, Any] = {}
    for table, rows in _paper_results()["tables"].items():
        tables[table] = {}
        for row, values in rows.items():
            tables[table][row] = {column: _empty_cell(value) for column, value in values.items()}
    return tables


@dataclass
class TableReport:
    """Our results beside the paper's. ``str()`` formats them as Markdown.

    Attributes:
        tables: The cells by table, row and column. Each has ``paper`` (None if it gives none),
            ``ours`` (None if not run), ``difference``, ``source`` and ``departures``.
        sizes: The backbone's ``parameters`` and ``macs``, for each row that has a run.
        notes: Messages about runs that are unfinished, or that compete for a cell.
    """

    tables: dict[str, dict[str, dict[str, dict[str, Any]]]] = field(default_factory=empty_tables)
    sizes: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def table_for(self, table: str, weights: str) -> str:
        """Add a copy of ``table`` for runs from other initial weights, and return its name."""
        name = f"{table}_{weights}"
        self.tables.setdefault(name, empty_tables().get(table, {}))
        return name

    def fill_cell(
        self, position: tuple[str, str, str], value: float, source: str, departures: dict[str, str]
    ) -> None:
        """Fill a cell, unless it holds a run that is at least as close to the recipe."""
        table, row, column = position
        cells = self.tables.setdefault(table, {}).setdefault(row, {})
        if column not in cells:
            baselines = _paper_results()["dense_baselines"] if table == "dense" else {}
            cells[column] = _empty_cell(baselines.get(row, {}).get(column))
        cell = cells[column]
        if cell["ours"] is not None:
            is_closer = len(departures) < len(cell["departures"])
            kept, other = (source, cell["source"]) if is_closer else (cell["source"], source)
            self.note(f"{other} has results for the same cells as {kept}, which is shown.")
            if not is_closer:
                return
        difference = None if cell["paper"] is None else round(value - cell["paper"], 2)
        cell.update(ours=round(value, 2), difference=difference, source=source)
        cell["departures"] = departures

    def fill_latency(
        self, priority: tuple[int, ...], times: dict[str, float], source: str, setting: str
    ) -> None:
        """Replace the latency column, unless its times have at least this priority."""
        if priority > getattr(self, "_latency_priority", ()):
            self._latency_priority = priority
            self.tables["latency"] = empty_tables()["latency"]
            for model, value in times.items():
                self.fill_cell(("latency", model, "ms"), value, source, {"setting": setting})

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def __str__(self) -> str:
        lines = [f"{LEGEND} {_SIZE_LEGEND}"]
        footnotes: list[str] = []
        fullest_first = sorted(self.tables.items(), key=lambda item: -_count_results(item[1]))
        for table, rows in fullest_first:
            if not rows:
                continue
            columns = list(dict.fromkeys(name for cells in rows.values() for name in cells))
            has_sizes = any(row in self.sizes for row in rows)
            header = ["Parameters", "GMACs", *columns] if has_sizes else columns
            lines += ["", f"## {_title(table)}", "", f"| | {' | '.join(header)} |"]
            lines.append("|---" * (len(header) + 1) + "|")
            for row, cells in rows.items():
                texts = [
                    _format_cell(cells[name], footnotes) if name in cells else ""
                    for name in columns
                ]
                if has_sizes:
                    texts = [*_format_size(self.sizes.get(row)), *texts]
                lines.append(f"| {_escape(row)} | {' | '.join(texts)} |")
        if footnotes:
            lines += ["", "## Departures from the recipe", ""]
            lines += [f"- †{n}: {_escape(text)}" for n, text in enumerate(footnotes, 1)]
        if self.notes:
            lines += ["", "## Notes", "", *(f"- {_escape(note)}" for note in self.notes)]
        return "\n".join(lines)


def _count_results(rows: dict[str, dict[str, dict[str, Any]]]) -> int:
    return sum(cell["ours"] is not None for cells in rows.values() for cell in cells.values())


def _format_size(size: dict[str, int] | None) -> list[str]:
    return [f"{size['parameters'] / 1e6:.1f}M", f"{size['macs'] / 1e9:.2f}"] if size else ["", ""]


def _format_cell(cell: dict[str, Any], footnotes: list[str]) -> str:
    if cell["ours"] is None:
        return f"not run / {cell['paper']:.1f}"
    text = f"**{cell['ours']:.1f}** / -"
    if cell["paper"] is not None:
        text = f"**{cell['ours']:.1f}** / {cell['paper']:.1f} / {cell['difference']:+.1f}"
    if not cell["departures"]:
        return text
    details = "; ".join(f"{part}: {how}" for part, how in cell["departures"].items())
    footnote = f"{cell['source']}. {details}."
    if footnote not in footnotes:
        footnotes.append(footnote)
    return f"{text} †{footnotes.index(footnote) + 1}"


def _escape(text: str) -> str:
    """Escape Markdown, so that users' paths are shown as they are."""
    return re.sub(r"([\\`*\[\]<>|&]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


@expands_home
def gather_table(
    work_dirs: PathLike | Iterable[PathLike], out: PathLike | None = None
) -> TableReport:
    """Tabulate finished runs beside the paper's results, marking each departure from the recipe.

    Args:
        work_dirs: Work directories, or folders of them. Their run.json, robustness.json and
            benchmark.json are read.
        out: A .md file to write. The same data is written beside it as .json.
    """
    path = output_file(out, ".md") if out else None
    readers: dict[str, Callable[..., None]] = {
        RECORD_NAME: _add_run,
        "robustness.json": _add_robustness,
        "benchmark.json": _add_latency,
    }
    if path and path.with_suffix(".json").name in readers:
        raise ConfigError(f"The JSON beside {path} would replace results. Choose another name.")
    if path:
        check_overwrite(path, lambda old: old.read_bytes().startswith(LEGEND.encode()))
        check_overwrite(
            path.with_suffix(".json"),
            json_matching(lambda old: set(old) - {"sizes"} == {"tables", "notes"}),
        )
    report = TableReport()
    runs: dict[str, RunRecord] = {}
    folders = path_list(work_dirs)
    for file in dict.fromkeys(_result_files(folders, readers, report)):
        try:
            contents = json.loads(file.read_bytes())
            readers[file.name](report, contents, file)
            if file.name == RECORD_NAME and contents["finished"]:
                runs[str(file.parent)] = contents
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(
                f"{file} is damaged, or was not written by mmscformer ({error!r}). Run its "
                "command again (for training, with --resume), or move it away."
            ) from error
    _show_baselines_beside_other_weights(report, runs)
    _add_other_runs(report, runs)
    _add_sizes(report, runs)
    if path:
        with atomic_write(path) as markdown:
            markdown.write(f"{report}\n".encode())
        write_json(path.with_suffix(".json"), asdict(report))
    return report


def _result_files(
    folders: Iterable[PathLike], names: Iterable[str], report: TableReport
) -> Iterator[Path]:
    for folder in map(Path, folders):
        if not folder.is_dir():
            raise DataError(f"{folder} is not a folder. Give the runs' work directories.")
        files = [file for name in names for sub in ("", "*/") for file in folder.glob(sub + name)]
        if not files:
            report.note(f"{folder} holds no results.")
        yield from sorted(files)


def _is_score(value: object) -> TypeGuard[float]:
    """Where nothing could be scored, a metric is missing, NaN, or COCO's -1."""
    return isinstance(value, int | float) and value >= 0


def _add_run(report: TableReport, run: RunRecord, file: Path) -> None:
    source = str(file.parent)
    if not run["finished"]:
        report.note(f"{source} has not finished. Continue it with --resume.")
        return
    recipe = recipes.recipe_followed(run)
    if recipe is None:
        return
    table, factor, metrics = _COLUMNS[recipe.name]
    departures = recipes.departures(run, recipe)
    substitute = recipes.substitute_weights(run) if recipe.starts_from_imagenet else None
    if substitute:
        table = report.table_for(table, substitute.name)
        del departures["initial weights"]  # That table's title names these weights.
        if substitute.departure:
            departures["initial weights"] = substitute.departure
        if substitute.origin:
            report.note(f"{source} began with weights that were {substitute.origin}.")
    values = {column: run["metrics"].get(metric) for column, metric in metrics.items()}
    scores = {column: value for column, value in values.items() if _is_score(value)}
    if 0 < len(scores) < len(values):
        report.note(f"{source} ended without some of its scores.")
    for column, score in scores.items():
        position = (table, str(recipes.backbone_of(run)), column)
        report.fill_cell(position, factor * score, source, departures)


def _show_baselines_beside_other_weights(report: TableReport, runs: dict[str, RunRecord]) -> None:
    """Repeat the baselines' rows in the tables of runs from starter or distilled weights."""
    baselines = {recipes.backbone_of(run) for run in runs.values() if recipes.is_baseline(run)}
    for table, rows in report.tables.items():
        base, _, weights = table.rpartition("_")
        if weights in _WEIGHTS_TITLES:
            rows |= {
                row: cells for row, cells in report.tables.get(base, {}).items() if row in baselines
            }


def _add_other_runs(report: TableReport, runs: dict[str, RunRecord]) -> None:
    """Give a row to each run that fills no cell, such as a second seed or a custom arch."""
    shown = set()
    for rows in report.tables.values():
        for cells in rows.values():
            shown |= {cell["source"] for cell in cells.values()}
    for source, run in runs.items():
        if source in shown:
            continue
        metrics = run.get("metrics", {})
        for metric in [name for name in _MAIN_METRICS if name in metrics] or metrics:
            value = metrics[metric]
            if _is_score(value):
                value *= _MAIN_METRICS.get(metric, 1)
                report.fill_cell((_OTHER_RUNS, source, metric), value, source, {})
        if source not in report.tables.get(_OTHER_RUNS, {}):
            report.note(f"{source} ended without scores, as a detector that finds nothing does.")


def _add_sizes(report: TableReport, runs: dict[str, RunRecord]) -> None:
    for source, run in runs.items():
        is_other = source in report.tables.get(_OTHER_RUNS, {})
        row = source if is_other else recipes.backbone_of(run)
        if row and row not in report.sizes and (size := backbone_size(run)):
            report.sizes[row] = size


def _add_robustness(report: TableReport, results: dict[str, Any], file: Path) -> None:
    run = results["run"]
    recipe = run and recipes.recipe_followed(run)
    if not recipe:
        report.note(f"{file} scores {results['model']}, which is from none of the recipes.")
        return
    departures = recipes.departures(run, recipe)
    if recipe is recipes.DISTILLED:
        departures.setdefault("model", "it is the distilled one")
    for key, score in results["scores"].items():
        if key == "imagenet_c" and not score["complete"]:
            report.note(f"{file} has a partial ImageNet-C, which gives no mCE.")
        elif key != "clean":
            column = "ImageNet-C mCE" if key == "imagenet_c" else score["title"]
            test_departures = dict(departures)
            if not score["complete"]:
                test_departures["test set"] = (
                    f"{score['pictures']:,} images, a part of {score['title']}"
                )
            position = ("robustness", str(recipes.backbone_of(run)), column)
            report.fill_cell(position, score["value"], str(file), test_departures)


def _add_latency(report: TableReport, results: dict[str, Any], file: Path) -> None:
    """Fill the whole latency column from one setting: the one closest to the paper's."""
    keys = ("batch", "dtype", "runtime")
    settings: dict[str, list[dict[str, Any]]] = {}
    for row in results["rows"]:
        is_comparable = row["size"] == [512, 512] and "latency_ms" in row
        if is_comparable and row["model"] in report.tables["latency"]:
            setting = ", ".join([results["device"], *(f"{key} {row[key]}" for key in keys)])
            settings.setdefault(setting, []).append(row)
    for setting, rows in settings.items():
        priority = (results["device_type"] == "cuda", rows[0]["batch"] == 32, len(rows))
        times = {row["model"]: row["latency_ms"] for row in rows}
        report.fill_latency(priority, times, str(file), setting)
