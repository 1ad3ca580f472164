"""Collects finished runs into the paper's tables."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..engine.run_record import RECORD_NAME
from ..errors import ConfigError, DataError
from ..files import (
    PathLike,
    atomic_write,
    json_that,
    output_file,
    path_list,
    refuse_foreign,
    write_json,
)
from ..weights.records import RunRecord, value_at
from ..weights.starter import STARTER
from . import recipes
from .report import LEGEND, TableReport


def _retrieval(titles: dict[str, str]) -> tuple[str, int, dict[str, str]]:
    columns = {f"{titles[p]} {name}": f"{p}/{name}" for p in titles for name in ("rank-1", "mAP")}
    return "retrieval", 1, columns


# For each recipe: its table, the factor that gives per cent, and each column's metric.
_COLUMNS = {
    recipes.IMAGENET.name: ("classification", 1, {"top-1": "accuracy/top1"}),
    recipes.DISTILLED.name: ("classification", 1, {"top-1, distilled": "accuracy/top1"}),
    recipes.MASK_RCNN.name: (
        "dense",
        100,
        {
            f"{title} AP{iou}": f"coco/{kind}_mAP{iou and '_'}{iou}"
            for title, kind in (("box", "bbox"), ("mask", "segm"))
            for iou in ("", "50", "75")
        },
    ),
    recipes.SEMANTIC_FPN.name: ("dense", 1, {"mIoU": "mIoU"}),
    recipes.SYSU.name: _retrieval({"sysu_all": "SYSU all", "sysu_indoor": "SYSU indoor"}),
    recipes.LLCM.name: _retrieval(
        {"llcm_vis_to_ir": "LLCM VIS to IR", "llcm_ir_to_vis": "LLCM IR to VIS"}
    ),
}


def gather_table(
    work_dirs: PathLike | Iterable[PathLike], out: PathLike | None = None
) -> TableReport:
    """Set finished runs beside the paper's figures, marking each departure from the recipe.

    Args:
        work_dirs: Work directories, or folders of them. Their run.json, robustness.json and
            benchmark.json are read.
        out: A .md file to write. The same data goes beside it as .json.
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
        refuse_foreign(path, lambda earlier: earlier.read_bytes().startswith(LEGEND.encode()))
        refuse_foreign(
            path.with_suffix(".json"), json_that(lambda old: set(old) == {"tables", "notes"})
        )
    report = TableReport()
    folders = path_list(work_dirs)
    for file in dict.fromkeys(_result_files(folders, readers, report)):
        try:
            readers[file.name](report, json.loads(file.read_bytes()), file)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(
                f"{file} is damaged, or was not written by mmscformer ({error!r}). Run its "
                "command again (for training, with --resume), or move it away."
            ) from error
    if path:
        with atomic_write(path) as markdown:
            markdown.write(f"{report}\n".encode())
        write_json(path.with_suffix(".json"), asdict(report))
    return report


def _result_files(
    folders: Iterable[PathLike], names: Iterable[str], report: TableReport
) -> Iterator[Path]:
    for folder in (Path(each).expanduser() for each in folders):
        if not folder.is_dir():
            raise DataError(f"{folder} is not a folder. Give the runs' work directories.")
        files = [file for name in names for up in ("", "*/") for file in folder.glob(up + name)]
        if not files:
            report.note(f"{folder} holds no results.")
        yield from sorted(files)


def _add_run(report: TableReport, run: RunRecord, file: Path) -> None:
    source = str(file.parent)
    if (recipe := recipes.recipe_followed(run)) is None:
        report.note(f"{source} is a run of a model that is in none of the tables.")
        return
    if not run["finished"]:
        report.note(f"{source} has not finished. Continue it with --resume.")
        return
    table, factor, metrics = _COLUMNS[recipe.name]
    departures = recipes.departures(run, recipe)
    if recipe.starts_from_imagenet and value_at(run, "initial_weights.source") == STARTER:
        table = report.starter_table(table)
        del departures["initial weights"]  # The table's title says so.
    for column, metric in metrics.items():
        value = run["metrics"].get(metric)
        if value is None or not value >= 0:  # NaN, or COCO's -1, where nothing could be scored.
            report.note(f"{source} ended without some of its scores.")
        else:
            place = (table, recipes.backbone_of(run), column)
            report.offer(place, factor * value, source, departures)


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
            partial = {"test set": f"{score['pictures']:,} pictures, a part of {score['title']}"}
            marks = departures | ({} if score["complete"] else partial)
            place = ("robustness", recipes.backbone_of(run), column)
            report.offer(place, score["value"], str(file), marks)


def _add_latency(report: TableReport, results: dict[str, Any], file: Path) -> None:
    """The whole column is of one setting of one file: that nearest to the paper's."""
    keys = ("batch", "dtype", "runtime")
    settings: dict[str, list[dict[str, Any]]] = {}
    for row in results["rows"]:
        is_comparable = row["size"] == [512, 512] and "latency_ms" in row
        if is_comparable and row["model"] in report.tables["latency"]:
            setting = ", ".join([results["device"], *(f"{key} {row[key]}" for key in keys)])
            settings.setdefault(setting, []).append(row)
    for setting, rows in settings.items():
        merit = (results["device_type"] == "cuda", rows[0]["batch"] == 32, len(rows))
        times = {row["model"]: row["latency_ms"] for row in rows}
        report.offer_latency(merit, times, str(file), setting)
