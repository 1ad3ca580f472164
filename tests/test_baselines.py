"""timm backbones under our recipes, the other detectors' recipes, and their rows in the table."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from mmengine.registry import MODELS

import mmscformer
from mmscformer.apis.swap.baseline import use_baseline
from mmscformer.engine.run_record import recipe_of
from mmscformer.errors import ConfigError
from mmscformer.experiments import recipes
from mmscformer.inference.load_model import build_model

from .helpers import REPO, TINY_BACKBONE, config
from .test_docs import code_blocks

DETECTOR, SEGMENTOR = "maskrcnn_scformer_l_1x_coco", "fpn_scformer_l_40k_ade20k"
ONE_STEP = {
    "train_dataloader": dict(num_workers=0, dataset=dict(indices=2)),
    "val_dataloader": dict(num_workers=0, dataset=dict(indices=1)),
    "val_dataloader.dataset.pipeline.1.scale": (96, 64),
    "train_dataloader.dataset.pipeline.2.scale": (96, 64),
}
FEW_BOXES = {"model.test_cfg.rpn.max_per_img": 8, "model.train_cfg.rpn_proposal.max_per_img": 8}


def finished_run(name, backbone=None, metrics=(), samples=(117_266, 5000)):
    """Return the record of a whole run on the recipe's GPUs."""
    cfg = config(name)
    start, arch = dict(source="starter", run=None), None
    if backbone:
        use_baseline(cfg, backbone, None)
        start["source"] = cfg.model.backbone.init_cfg.checkpoint
    else:
        arch = MODELS.build(cfg.model.backbone).arch_record
    return dict(
        arch=arch,
        recipe=recipe_of(cfg),
        samples=dict(zip(("train", "val"), samples, strict=True)),
        total_batch=cfg.auto_scale_lr.base_batch_size,
        accumulate=1,
        changed_on_resume=False,
        initial_weights=start,
        finished=True,
        metrics=dict(metrics),
    )


def write_runs(**runs):
    for folder, record in runs.items():
        Path(folder).mkdir()
        Path(folder, "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize("name", [DETECTOR, SEGMENTOR, "upernet_scformer_l_160k_ade20k"])
def test_a_baseline_changes_only_the_backbone_and_the_widths(name):
    samples = (117_266, 5000) if name == DETECTOR else (20_210, 2000)
    record = finished_run(name, "resnet50", samples=samples)
    assert record["initial_weights"]["source"] == "resnet50.tv_in1k"
    assert "[256, 512, 1024, 2048]" in str(record["recipe"]["model"])
    assert recipes.departures(record, recipes.recipe_followed(record)) == {}


def test_weights_from_more_than_imagenet_1k_are_a_departure():
    record = finished_run(DETECTOR, "convnext_atto.d2_in1k")
    assert recipes.departures(record, recipes.MASK_RCNN) == {}
    record["initial_weights"]["source"] = "convnext_tiny.in12k_ft_in1k"
    assert list(recipes.departures(record, recipes.MASK_RCNN)) == ["initial weights"]


@pytest.mark.parametrize(
    "name", ["swin_tiny_patch4_window7_224", "fastvit_t8", "mobilenetv3_small_050", "pvt_v2_b0"]
)
def test_other_families_give_nchw_feature_maps_that_fit_the_neck(name):
    cfg = config(SEGMENTOR)
    use_baseline(cfg, name, False)
    outputs = MODELS.build(cfg.model.backbone)(torch.randn(2, 3, 64, 96))
    sizes = [(16, 24), (8, 12), (4, 6), (2, 3)]
    widths = cfg.model.neck.in_channels
    assert [x.shape[1:] for x in outputs] == [(n, *s) for n, s in zip(widths, sizes, strict=True)]


def test_the_input_gets_the_baselines_own_mean_and_std():
    cfg = config(DETECTOR)
    use_baseline(cfg, "tf_mobilenetv3_small_075", False)
    assert cfg.model.data_preprocessor.mean == cfg.model.data_preprocessor.std == [127.5] * 3


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "resnet5O", "resnet50.no_such_tag"])
def test_what_cannot_be_a_baseline_is_refused_by_name(name):
    with pytest.raises(ConfigError, match=name.partition(".")[0]):
        use_baseline(config(DETECTOR), name, None)


def test_a_baseline_trains_from_timms_weights_and_its_checkpoint_works_alone(shared_data, resnet18):
    options = ONE_STEP | FEW_BOXES | {"train_cfg.max_epochs": 1, "optim_wrapper.optimizer.lr": 0.0}
    runner = mmscformer.train(
        DETECTOR, backbone=resnet18, data_root=shared_data / "coco", cfg_options=options
    )
    assert Path(runner.work_dir).name == "maskrcnn_resnet18.a1_in1k_1x_coco"
    x = torch.randn(1, 3, 64, 64)
    expected = timm.create_model(resnet18, pretrained=True, features_only=True).eval()(x)[1:]
    torch.testing.assert_close(runner.model.backbone.eval()(x), expected)
    assert mmscformer.Predictor(runner.checkpoint_hook.last_ckpt).classes[0] == "person"
    assert mmscformer.gather_table("work_dirs").tables["dense"]["resnet18"]["box AP"]["ours"] == 0


@pytest.mark.parametrize(
    ("name", "table", "options"),
    [
        ("maskrcnn_scformer_m_3x_coco", "maskrcnn_3x", FEW_BOXES),
        ("cascade_maskrcnn_scformer_m_3x_coco", "cascade", FEW_BOXES),
        ("retinanet_scformer_m_1x_coco", "retinanet", {}),
    ],
)
def test_the_other_detectors_train_and_have_tables_of_their_own(shared_data, name, table, options):
    options = ONE_STEP | TINY_BACKBONE | options | {"train_cfg.max_epochs": 1}
    if "3x" in name:
        options["train_dataloader.dataset.pipeline.2.scale"] = [(96, 48), (96, 64)]
    runner = mmscformer.train(config(name, options, shared_data / "coco"), work_dir="tiny")
    assert runner.run_record["total_batch"] == 16
    assert runner.iter == 1
    write_runs(whole=finished_run(name, metrics={"coco/bbox_mAP": 0.4}))
    cell = mmscformer.gather_table("whole").tables[f"{table}_starter"]["scformer_m"]["box AP"]
    assert (cell["ours"], cell["paper"]) == (40, None)


def test_every_finished_run_has_a_row():
    ade = dict(metrics={"mIoU": 30.0}, samples=(20_210, 2000))
    custom = finished_run("fpn_scformer_xxs_40k_ade20k", **ade)
    custom["arch"] |= dict(name=None, depths=[1, 1, 1, 1])
    write_runs(
        xxs=finished_run("fpn_scformer_xxs_40k_ade20k", **ade),
        xxs_seed_2=finished_run("fpn_scformer_xxs_40k_ade20k", **ade),
        iformer=finished_run("fpn_iformer_s_40k_ade20k", **ade),
        resnet=finished_run(SEGMENTOR, "resnet50", **ade),
        custom=custom,
    )
    report = mmscformer.gather_table(".")
    assert {"scformer_xxs", "iformer_s", "resnet50"} <= set(report.tables["dense_starter"])
    assert set(report.tables["other"]) == {"xxs_seed_2", "custom"}
    assert "| resnet50 | 23.5M | 4.09 |" in str(report)  # torchvision gives 4.09 too.
    assert "**30.0** / 36.7 / -6.7" in str(report)
    assert "| scformer_xxs | 1.7M | 0.30 |" in str(report)
    first_table = str(report).split("## ")[1]
    assert "| scformer_xxs |" in first_table
    assert "| resnet50 |" in first_table


def test_a_run_without_scores_has_one_note_and_no_empty_table():
    record = finished_run("retinanet_scformer_m_1x_coco")
    write_runs(nothing=record | {"metrics": {}})
    report = mmscformer.gather_table("nothing")
    assert [note.partition(",")[0] for note in report.notes] == ["nothing ended without scores"]
    assert "RetinaNet" not in str(report)


def test_the_documented_test_dev_config_writes_a_submission(shared_data):
    coco = Path("data/coco")
    (coco / "annotations").mkdir(parents=True)
    labels = json.loads((shared_data / "coco/annotations/instances_val2017.json").read_text())
    image = labels["images"][0]
    (coco / "test2017").mkdir()
    shutil.copy(shared_data / "coco/val2017" / image["file_name"], coco / "test2017")
    info = dict(images=[image], categories=labels["categories"])
    (coco / "annotations/image_info_test-dev2017.json").write_text(json.dumps(info))
    (source,) = [s for s in code_blocks(REPO / "docs/paper.md", "python") if "test-dev" in s]
    Path("test_dev.py").write_text(source)
    options = TINY_BACKBONE | FEW_BOXES | {"model.test_cfg.rcnn": dict(score_thr=0, max_per_img=3)}
    cfg = mmscformer.load_config("test_dev.py", options)
    torch.save(build_model(cfg).state_dict(), "model.pth")
    mmscformer.test(cfg, "model.pth")
    for kind in ("bbox", "segm"):
        results = json.loads(Path(f"submission/test_dev.{kind}.json").read_text())
        assert [result["image_id"] for result in results] == [image["id"]] * 3
        assert {r["category_id"] for r in results} <= {c["id"] for c in labels["categories"]}
