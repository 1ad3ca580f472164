import copy
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

import mmscformer
from mmscformer.checkpoint.writing import save_backbone
from mmscformer.cli import build_parser, main
from mmscformer.engine.config import bundled_configs
from mmscformer.engine.run_record import recipe_of
from mmscformer.errors import ConfigError, DataError
from mmscformer.experiments.recipes import substitute_weights

from .cls.folders import small_run
from .cls.test_robustness import copy_some_classes
from .cls.test_starter_classifier import write_starter_with_classifier
from .helpers import REPO, assert_same_tensors, config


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
        assert "127,960 steps, 2.7 million images" in plan[3]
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
    assert re.search(r"\| scformer_l .* not run / 44.3 ", Path("work_dirs/tables.md").read_text())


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


def write_dense_run(folder, start, score):
    record = run_record("maskrcnn_scformer_l_1x_coco", (117_266, 5000), 16, start)
    record["metrics"] = {"coco/bbox_mAP": score}
    Path(folder).mkdir()
    Path(folder, "run.json").write_text(json.dumps(record))


def start_from(checkpoint):
    """Return what a run of L records about these initial weights."""
    backbone = mmscformer.SCFormer("l", init_cfg=dict(type="Pretrained", checkpoint=checkpoint))
    backbone.init_weights()
    return backbone.initial_weights


def box_ap(report, table):
    cell = report.tables[table]["scformer_l"]["box AP"]
    return cell["ours"], cell["departures"]


def test_each_kind_of_initial_weights_has_a_table_of_its_own():
    imagenet = run_record("scformer_l_300e_in1k", (1_281_167, 50_000), 2048)
    planned = dict(teacher="convnext_tiny.in12k_ft_in1k", pictures=118_287, steps=100_000)
    save_backbone(mmscformer.SCFormer("l"), Path("own.pth"), int8=True, warm_start=planned)
    write_dense_run("a", dict(source="epoch_300.pth", run=imagenet), 0.441)
    write_dense_run("b", start_from("starter"), 0.3)
    write_dense_run("c", start_from("own.pth"), 0.4)
    report = mmscformer.gather_table(".")
    cells = [box_ap(report, name) for name in ("dense", "dense_starter", "dense_distilled")]
    assert cells == [(44.1, {}), (30.0, {}), (40.0, {})]
    assert "**30.0**" in str(report).partition("from the starter weights")[2]
    assert "**40.0**" in str(report).partition("from distilled weights")[2]
    assert "on 118,287 images" in str(report)

    # A copy of the starter weights is not the user's own distillation.
    shutil.copyfile(REPO / "mmscformer/checkpoint/starters/scformer_l.pth", "copy.pth")
    write_dense_run("d", start_from("copy.pth"), 0.31)
    assert box_ap(mmscformer.gather_table("d"), "dense_starter") == (31.0, {})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(teacher="resnet18"), "from resnet18"),
        (dict(pictures=500), "500 images"),
        (dict(steps=5000), "5,000 steps"),
    ],
)
def test_another_distillation_than_the_plans_is_marked(change, words):
    planned = dict(teacher="convnext_tiny.in12k_ft_in1k", pictures=1_281_167, steps=100_000)
    write_dense_run("a", dict(source="own.pth", run=None, warm_start=planned | change), 0.4)
    _, departures = box_ap(mmscformer.gather_table("."), "dense_distilled")
    assert words in departures["initial weights"]


def test_a_run_that_did_not_record_its_starter_weights_is_marked():
    write_dense_run("a", dict(source="starter", run=None), 0.3)
    _, departures = box_ap(mmscformer.gather_table("."), "dense_starter")
    assert "another release's starter weights" in departures["initial weights"]


def test_a_run_resumes_after_its_starter_weights_are_replaced_and_is_marked(
    dummy_starter, shared_data
):
    def train(folder, steps):
        options = {
            "train_cfg.max_iters": steps,
            "model.backbone.frozen_stages": 4,
            "model.data_preprocessor.size": (64, 64),
            "train_dataloader.batch_size": 2,
            "train_dataloader.num_workers": 0,
            "train_dataloader.dataset.pipeline.2.scale": (96, 64),
            "train_dataloader.dataset.pipeline.3.crop_size": (64, 64),
            "val_dataloader.num_workers": 0,
            "val_dataloader.dataset.indices": 1,
            "val_dataloader.dataset.pipeline.1.scale": (96, 64),
        }
        cfg = config("fpn_scformer_xxs_40k_ade20k", options, root)
        return mmscformer.train(cfg, work_dir=folder, resume=True)

    def departures(folder):
        run = json.loads(Path(folder, "run.json").read_text())
        return substitute_weights(run).departure

    root = shared_data / "ade/ADEChallengeData2016"
    train("old", 1)
    assert departures("old") is None
    write_starter_with_classifier()
    resumed = train("old", 2)
    assert resumed.iter == 2
    assert_same_tensors(resumed.model.backbone.state_dict(), dummy_starter)
    assert "which differ from this one's" in departures("old")
    train("new", 1)
    assert departures("new") is None


def test_the_distilled_plan_makes_each_file_before_it_is_read(capsys):
    arguments = ["--plan", "--weights", "distilled", "--arch", "s", "l", "--gpus", "6"]
    assert main(["table", *arguments, "--images", "my photos"]) == 0
    plan = capsys.readouterr().out.splitlines()
    written, sources, trained_from = {}, {}, {}
    for words in commands_in(plan):
        job = build_parser().parse_args(words)
        if words[0] == "warm-start":
            assert (job.images, job.gpus, job.batch_size) == (["my photos"], 4, 32)
            sources[job.arch] = job.grow_from and written[job.grow_from]
            written[job.output] = job.arch
        elif words[0] == "train":
            trained_from[job.work_dir] = written[job.pretrained]
    assert sources == {"ml": None, "m": "ml", "s": "m", "l": None}
    assert trained_from == {
        "work_dirs/maskrcnn_scformer_s_1x_coco_distilled": "s",
        "work_dirs/maskrcnn_scformer_l_1x_coco_distilled": "l",
        "work_dirs/fpn_scformer_s_40k_ade20k_distilled": "s",
        "work_dirs/fpn_scformer_l_40k_ade20k_distilled": "l",
    }
    # Four distillations of 100,000 steps of 128, and twice the dense runs' 127,960 steps.
    assert "8 run(s), 655,920 steps, 56.6 million images" in plan[2]
    with pytest.raises(ConfigError, match="Add --weights distilled"):
        mmscformer.plan_table(1, images="photos")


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
