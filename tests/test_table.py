import copy
import json
import shlex
from pathlib import Path

import pytest
import yaml

import mmscformer
from mmscformer.cli import build_parser, main
from mmscformer.engine.config import bundled_configs
from mmscformer.engine.run_record import recipe_of
from mmscformer.errors import ConfigError, DataError

from .cls.folders import small_run
from .cls.test_robustness import copy_some_classes
from .helpers import REPO, config


def commands_in(plan):
    return [shlex.split(line)[1:] for line in plan if line.startswith("mmscformer")]


def test_the_papers_plan_is_in_order_and_divides_each_batch():
    commands = commands_in(mmscformer.plan_table(24, ["m"]))
    assert [words[1] for words in commands] == [
        "coco",
        "ade20k",
        "scformer_m_300e_in1k",
        "maskrcnn_scformer_m_1x_coco",
        "fpn_scformer_m_40k_ade20k",
        "scformer_m",
        "work_dirs",
    ]
    job = build_parser().parse_args(commands[3])
    assert (job.gpus, job.pretrained) == (16, "work_dirs/scformer_m_300e_in1k/epoch_300.pth")


def test_the_starter_plan_has_the_dense_runs_alone_in_folders_of_their_own(monkeypatch):
    monkeypatch.setattr("mmscformer.experiments.recipes.starter_names", lambda: ["scformer_m"])
    with pytest.raises(ConfigError, match="no starter weights for scformer_l"):
        mmscformer.plan_table(8, ["m", "l"], weights="starter")
    jobs = {}
    for weights in ("imagenet", "starter"):
        plan = mmscformer.plan_table(8, ["m"], weights=weights)
        commands = commands_in(plan)
        jobs[weights] = [build_parser().parse_args(c) for c in commands if c[0] == "train"]
        # COCO has 12 epochs of 7,330 steps of 16, ADE20K 40,000 of 32, ImageNet 300 x 625 of 2,048.
        assert "315,460 steps, 386.7 million images" in plan[1]
        assert "127,960 steps, 2.7 million images" in plan[2]
    assert [job.pretrained for job in jobs["starter"]] == [None, None]
    assert len({job.work_dir for both in jobs.values() for job in both}) == 5


def test_the_whole_chain_in_miniature(shared_data, capsys):
    for split in ("train", "val"):
        copy_some_classes(shared_data, f"data/imagenet/{split}", 4)
    Path("data/coco").symlink_to(shared_data / "coco")
    Path("data/ade").symlink_to(shared_data / "ade")
    dense = {"train_dataloader.batch_size": 2, "train_dataloader.dataset.indices": 2}
    dense |= {"train_dataloader.num_workers": 0, "val_dataloader.num_workers": 0}
    dense |= {
        "val_dataloader.dataset.indices": 1,
        "val_dataloader.dataset.pipeline.1.scale": (96, 64),
    }
    dense |= {"train_dataloader.dataset.pipeline.2.scale": (96, 64)}
    smaller = {
        "in1k": small_run(),
        "coco": dense
        | {"train_cfg.max_epochs": 1, "model.train_cfg.rcnn.sampler.num": 8}
        | {
            "model.test_cfg.rpn.max_per_img": 8,
            "model.test_cfg.rcnn": dict(score_thr=0, max_per_img=2),
        },
        "ade20k": dense
        | {"train_cfg.max_iters": 1, "model.data_preprocessor.size": (64, 64)}
        | {"train_dataloader.dataset.pipeline.3.crop_size": (64, 64)},
    }
    weights = "work_dirs/scformer_m_300e_in1k/epoch_1.pth"
    for line in mmscformer.plan_table(1, ["m"]):
        if not line.startswith("mmscformer") or line.startswith("mmscformer download"):
            continue
        _, *words = shlex.split(line.replace("epoch_300", "epoch_1").replace(" --peers", ""))
        if words[0] == "train":
            options = smaller[words[1].rpartition("_")[2]]
            words += [
                "--accumulate",
                "1",
                "--cfg-options",
                *(f"{k}={v!r}" for k, v in options.items()),
            ]
        elif words[0] == "benchmark":
            words += ["--batch", "1", "--rounds", "1"]
        else:
            robustness = ["robustness", "scformer_m_300e_in1k", weights]
            assert main([*robustness, "--imagenet-a", "data/imagenet/val"]) == 0
        assert main(words) == 0, capsys.readouterr().err

    tables = json.loads(Path("work_dirs/tables.json").read_text())["tables"]
    filled = {
        column: cell
        for rows in tables.values()
        for column, cell in rows.get("scformer_m", {}).items()
        if cell["ours"] is not None
    }
    assert {"top-1", "ImageNet-A", "box AP", "mask AP75", "mIoU", "ms"} <= set(filled)
    assert {"data", "schedule", "batch", "initial weights"} <= set(filled["mIoU"]["departures"])
    assert "whose run departs in" in filled["box AP"]["departures"]["initial weights"]
    assert "test set" in filled["ImageNet-A"]["departures"]
    assert "| scformer_l | not run / 44.3 |" in Path("work_dirs/tables.md").read_text()


def run_record(name, samples, total_batch, start=None):
    return {
        "arch": dict(type="SCFormer", name="l"),
        "recipe": recipe_of(config(name, data_root="/elsewhere")),
        "samples": dict(zip(("train", "val"), samples, strict=True)),
        "total_batch": total_batch,
        "accumulate": 1,
        "changed_on_resume": False,
        "finished": True,
        "initial_weights": start,
        "metrics": {"coco/bbox_mAP": 0.441},
    }


@pytest.mark.parametrize(
    ("path", "value", "part"),
    [
        ("total_batch", 16, None),
        ("total_batch", 8, "batch"),
        ("accumulate", 8, "batch"),
        ("initial_weights.run.accumulate", 8, None),
        ("samples.val", 100, "data"),
        ("recipe.schedule.optim_wrapper.type", "AmpOptimWrapper", "schedule"),
        ("recipe.model.backbone.frozen_stages", 1, "model"),
        ("changed_on_resume", True, "schedule"),
        ("initial_weights", None, "initial weights"),
        ("initial_weights.run", None, "initial weights"),
        ("initial_weights.run.finished", False, "initial weights"),
    ],
)
def test_only_a_departure_is_marked(path, value, part):
    start = dict(
        source="a|b_*.pth", run=run_record("scformer_l_300e_in1k", (1_281_167, 50_000), 2048)
    )
    node = run = copy.deepcopy(
        run_record("maskrcnn_scformer_l_1x_coco", (117_266, 5000), 16, start)
    )
    *parents, last = path.split(".")
    for key in parents:
        node = node[key]
    node[last] = value
    Path("run.json").write_text(json.dumps(run))
    report = mmscformer.gather_table(".")
    departures = report.tables["dense"]["scformer_l"]["box AP"]["departures"]
    assert list(departures) == ([part] if part else [])
    assert f"**44.1** / 44.3 / -0.2{' †1' if part else ''} |" in str(report)
    assert "a|b" not in str(report)


def test_runs_from_the_starter_weights_have_a_table_of_their_own():
    imagenet = run_record("scformer_l_300e_in1k", (1_281_167, 50_000), 2048)
    for source, run, score in (("starter", None, 0.3), ("epoch_300.pth", imagenet, 0.441)):
        start = dict(source=source, run=run)
        record = run_record("maskrcnn_scformer_l_1x_coco", (117_266, 5000), 16, start)
        Path(source).mkdir()
        record["metrics"] = {"coco/bbox_mAP": score}
        Path(source, "run.json").write_text(json.dumps(record))
    report = mmscformer.gather_table(".")
    cells = [report.tables[name]["scformer_l"]["box AP"] for name in ("dense", "dense_starter")]
    assert [(cell["ours"], cell["departures"]) for cell in cells] == [(44.1, {}), (30.0, {})]
    assert "**30.0**" in str(report).partition("from the starter weights")[2]


def test_an_unfinished_run_is_not_shown_and_a_damaged_record_is_named():
    run = run_record("maskrcnn_scformer_l_1x_coco", (117_266, 5000), 16)
    Path("run.json").write_text(json.dumps({**run, "finished": False}))
    text = str(mmscformer.gather_table("."))
    assert "has not finished" in text
    assert "44.1" not in text
    Path("run.json").write_text("{")
    with pytest.raises(DataError, match=r"run\.json is damaged"):
        mmscformer.gather_table(".")


def test_the_model_index_has_every_config_and_no_results():
    index = yaml.safe_load((REPO / "model-index.yml").read_text())
    models = {model["Name"]: model for model in index["Models"]}
    assert list(models) == bundled_configs()
    assert not any({"Results", "Weights"} & set(model) for model in models.values())
    assert models["maskrcnn_scformer_l_1x_coco"]["Metadata"]["Parameters"] == 51_051_514
    assert models["iformer_l_300e_in1k"]["Metadata"]["Parameters"] == 86_637_096
    assert models["upernet_iformer_s_160k_ade20k"]["Metadata"]["FLOPs"] == pytest.approx(
        1079e9, rel=0.01
    )
