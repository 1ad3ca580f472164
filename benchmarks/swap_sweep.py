"""Runs ``swap`` on one stock config of each mmdet and mmseg family, and prints a table.

With untrained weights, it also predicts from each swapped model's checkpoint alone, and exports
the model to ONNX.

    python benchmarks/swap_sweep.py OUT_DIR [FAMILY...]

Each family gets a process of its own, with its memory capped. Results are kept in OUT_DIR, so a
stopped sweep resumes; families that are named are run again. Needs Linux.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import re
import resource
import tempfile
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

import mmscformer
from mmscformer.apis.init.dry_run import dry_run_model
from mmscformer.apis.swap.source import TOOLBOXES, stock_folder
from mmscformer.engine.config import QuickConfig
from mmscformer.engine.datasets import configured_classes, leaf_datasets
from mmscformer.errors import ExportError, UserError
from mmscformer.inference.load_model import build_model
from mmscformer.tasks import task_of

RESNET = re.compile(r"(^|[_-])(r|resnet)(18|50|101)")
# Config fragments, and configs that are not for training.
SKIPPED = re.compile(r"_tta|_base\.py|zeroshot|eval|^faster-rcnn.*mot\d|^yolox.*crowdhuman")
# Overrides, where the default config is broken as shipped, lacks the family's feature, or uses a
# ResNet that its name does not show.
OVERRIDES = {
    "mmdet/cascade_rpn": "cascade-rpn_faster-rcnn_r50-caffe_fpn_1x_coco.py",
    "mmdet/dcn": "faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py",
    "mmdet/dcnv2": "faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py",
    "mmdet/nas_fpn": "retinanet_r50_nasfpn_crop640-50e_coco.py",
    "mmdet/dsdl": "coco.py",
    "mmseg/dsdl": "voc.py",
}


def families() -> dict[str, str]:
    """Pick a config per family, preferring ResNet-50, then any ResNet, then the shortest name."""
    chosen = {}
    for toolbox in TOOLBOXES:
        for folder in sorted(stock_folder(toolbox).glob("[a-z]*/")):
            paths = sorted(folder.glob("*.py"))
            names = [path.name for path in paths if not SKIPPED.search(path.name)]
            names = names or [path.name for path in paths]
            if names and folder.name != "common":
                family = f"{toolbox}/{folder.name}"
                name = min(names, key=lambda n: ("r50" not in n, not RESNET.search(n), len(n)))
                chosen[family] = f"{toolbox}::{folder.name}/{OVERRIDES.get(family, name)}"
    return chosen


def try_export(config: Path) -> str:
    """Return 'any size', 'fixed size', or why the model does not export."""
    cfg = mmscformer.load_config(config)
    cfg.model.pop("teacher_ckpt", None)  # A distilled model would download its teacher.
    with tempfile.TemporaryDirectory() as folder, dry_run_model(cfg) as model:
        weights, graph = Path(folder, "model.pth"), Path(folder, "model.onnx")
        # Give BatchNorm real statistics. Otherwise all scores are equal, and ties sort either way.
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
        with suppress(Exception), torch.no_grad():  # Some models need other kinds of labels.
            batch, _ = task_of(cfg).dummy_batches(model, (3, 256, 256))
            model.train()
            model(**model.data_preprocessor(batch, True), mode="loss")
        torch.save(model.state_dict(), weights)
        try:
            try:
                mmscformer.export(cfg, weights, graph)
                return "any size"
            except ExportError:
                mmscformer.export(cfg, weights, graph, fixed_size=(256, 320))
                return "fixed size"
        except UserError as error:
            return " ".join(str(error).split())


def try_checkpoint_alone(config: Path) -> str:
    """Return 'predicts' if the checkpoint does so without its config, or else why not."""
    cfg = mmscformer.load_config(config)
    cfg.model.pop("teacher_ckpt", None)
    image = np.random.default_rng(0).integers(256, size=(96, 640, 3), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "model.pth")
        dataset = next(leaf_datasets(cfg.test_dataloader), None)
        classes = dataset and configured_classes(dataset, cfg.default_scope)
        meta = {"cfg": QuickConfig.of(cfg).pretty_text, "classes": classes}  # As train saves them.
        torch.save({"meta": meta, "state_dict": build_model(cfg).state_dict()}, weights)
        outcomes = []
        for arguments in ([cfg, weights], [weights]):
            try:
                mmscformer.Predictor(*arguments, device="cpu")(image)
                outcomes.append("predicts")
            except Exception as error:  # The toolbox's code can raise anything.
                outcomes.append(f"{type(error).__name__}: {error}")
    if outcomes[0] != "predicts":
        return f"not with its config either: {outcomes[0]}"
    return outcomes[1]


def try_one(config: str, result: Path, arch: str, gigabytes: float, exports: bool) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (int(gigabytes * 2**30),) * 2)
    try:
        swapped = mmscformer.swap(config, result.with_suffix(".py"), arch=arch, force=True)
        outcome = {"changes": swapped.changes, "alone": try_checkpoint_alone(swapped.path)}
        if exports:
            outcome["export"] = try_export(swapped.path)
    except UserError as error:
        outcome = {"refused": str(error).partition(".py: ")[2] or str(error)}
    usage = resource.getrusage(resource.RUSAGE_SELF)
    cost = {"seconds": usage.ru_utime + usage.ru_stime, "gigabytes": usage.ru_maxrss / 2**20}
    result.write_text(json.dumps({"config": config, **outcome, **cost}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("only", nargs="*", metavar="FAMILY", help="such as mmdet/dino")
    parser.add_argument("--arch", default="s")
    parser.add_argument("--gigabytes", type=float, default=8, help="the memory limit per family")
    parser.add_argument("--no-export", action="store_true")
    args = parser.parse_args()
    args.out_dir.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for module in ("mmscformer.det", "mmscformer.seg", "mmdet.models", "mmseg.models"):
        importlib.import_module(module)  # Once, before the forks.
    importlib.import_module("torch._dynamo")  # Otherwise each child's first optimiser imports it.
    gc.freeze()

    outcomes, exports = defaultdict(list), defaultdict(list)
    for family, config in families().items():
        if args.only and family not in args.only:
            continue
        result = args.out_dir / f"{re.sub(r'[^a-z0-9]', '_', family)}.json"
        if args.only:
            result.unlink(missing_ok=True)
        if not result.exists():
            job = (config, result, args.arch, args.gigabytes, not args.no_export)
            process = multiprocessing.get_context("fork").Process(target=try_one, args=job)
            process.start()
            process.join()
        outcome = json.loads(result.read_bytes()) if result.exists() else {"refused": "CRASHED"}
        is_resnet = RESNET.search(config.rpartition("/")[2]) or family in OVERRIDES
        outcomes["ResNet" if is_resnet else "other"].append((family, outcome.get("refused")))
        if "export" in outcome:
            exports[family.partition("/")[0]].append(outcome["export"])
        summary = f"swapped; alone: {outcome.get('alone')}; ONNX: {outcome.get('export')}"
        print(family, outcome.get("refused") or summary, flush=True)
    for toolbox, results in exports.items():
        print(
            f"\n{toolbox}: of {len(results)} swapped, {results.count('any size')} export for any "
            f"size, and {results.count('fixed size')} more for a fixed one."
        )
    for kind, results in outcomes.items():
        refused = [(family, reason) for family, reason in results if reason]
        print(f"\n{kind} backbones: {len(results) - len(refused)} of {len(results)} swapped.\n")
        print("\n".join(f"| {family} | {' '.join(reason.split())} |" for family, reason in refused))


if __name__ == "__main__":
    main()
