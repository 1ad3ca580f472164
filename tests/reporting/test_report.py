"""The report of a real run."""

import json
from html.parser import HTMLParser
from pathlib import Path

import cv2
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mmscformer
from mmscformer.apis.report import read_curves
from mmscformer.cli import main
from mmscformer.errors import ConfigError

from ..det import quirks
from ..engine.toy import toy_config
from ..helpers import TINY_BACKBONE
from ..user_data import scenes
from ..user_data.test_planning import init, instances, regions

NAMES = ['<script>alert("x")</script>', '" onmouseover="{{ 7 * 7 }}', "円盤 $x^$ &amp;"]
IMAGE = "<img src=x onerror=y>{}.jpg"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    """A run's folder, and its Runner."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("report"))
        renamed = quirks.edit_all("images", lambda _, i: dict(file_name=IMAGE.format(i)))
        data = instances(quirks.edit_all("categories", lambda _, i: dict(name=NAMES[i])), renamed)
        for i in range(3):
            Path(f"images/scene_{i + 1}.jpg").rename(f"images/{IMAGE.format(i)}")
        init(data, pretrained=False, size=64, epochs=8)
        options = TINY_BACKBONE | {"model.train_cfg.rcnn.sampler.num": 8}
        options["model.test_cfg.rpn.max_per_img"] = 8
        runner = mmscformer.train("mine.py", cfg_options=options, tensorboard=True)
        return Path(runner.work_dir), runner


def test_the_page_stands_alone_and_names_stay_text(detector):
    page = Page(detector[0] / "report.html")
    assert set(NAMES) <= set(page.texts)
    assert IMAGE[:20] in "".join(page.texts)
    assert not page.tags & {"script", "link", "a"}
    assert not [key for key, _ in page.attributes if key.startswith("on")]
    sources = [value.partition(";")[0] for key, value in page.attributes if key == "src"]
    assert sources == ["data:image/svg+xml"] * 3 + ["data:image/jpeg"] * 2


def test_tensorboard_gets_the_losses_and_scores_by_step(detector):
    folder, runner = detector
    events = EventAccumulator(str(next(folder.glob("*/vis_data")))).Reload()
    assert (
        events.Scalars("loss")[-1].step == events.Scalars("coco/segm_mAP")[-1].step == runner.iter
    )


def test_predict_takes_the_threshold_of_that_checkpoint_alone(detector):
    folder, runner = detector
    figures = json.loads((folder / "report.json").read_text())
    images = figures["images"]
    assert sum(i["found"] + i["missed"] + i["wrong_class"] for i in images) == sum(
        entry["count"] for entry in figures["classes"]
    )
    best = folder / figures["checkpoint"]
    predictor = mmscformer.Predictor(runner.config_copy, best, score_threshold="best")
    assert predictor.score_threshold == figures["score_threshold"] > 0
    with pytest.raises(ConfigError, match="mmscformer report"):
        mmscformer.Predictor(runner.checkpoint_hook.last_ckpt, score_threshold="best")


def test_a_12_bit_image_for_an_8_bit_model_is_named(detector, log):
    cv2.imwrite("dim.png", np.asarray(scenes.scene(0), np.uint16) * 16)
    model = detector[1].config_copy, detector[1].checkpoint_hook.last_ckpt
    mmscformer.Predictor(*model, cfg_options={"+test_dataloader.dataset.white": 4095})("dim.png")
    assert "nearly black" not in log()
    mmscformer.Predictor(*model)("dim.png")
    assert "dim.png uses a sixteenth" in log()


def test_the_command_repeats_validations_score_and_replaces_only_its_own(capsys):
    cfg, _ = init(regions(), pretrained=False, size=64, epochs=4)
    runner = mmscformer.train(cfg, work_dir="run", cfg_options=TINY_BACKBONE | {"report": False})
    assert not Path("run/report.html").exists()
    assert main(["report", "run"]) == main(["report", "run"]) == 0
    overall = json.loads(Path("run/report.json").read_text())["overall"]
    assert 100 * overall["mIoU"] == pytest.approx(runner.checkpoint_hook.best["mIoU"][0], abs=0.05)
    Path("run/report.html").write_text("<p>Mine")
    assert main(["report", "run"]) == main(["report", "images"]) == 1
    errors = capsys.readouterr().err
    assert "could overwrite" in errors
    assert "no run's config" in errors


@pytest.mark.parametrize("log_level", ["INFO", "WARNING"])
def test_curves_follow_resumes_and_forget_restarts(log_level):
    def steps(length, **start):
        logger = dict(type="LoggerHook", interval=3)
        options = {"train_cfg.max_iters": length, "+default_hooks.logger": logger}
        options["log_level"] = log_level
        mmscformer.train(toy_config(), cfg_options=options, **start)
        return list(read_curves(Path("run"))[0]["loss"])

    first = steps(6)
    assert steps(12, resume=True)[: len(first)] == first
    assert first[-1] == 6
    for later in ("iter_9.pth", "iter_12.pth"):
        Path("run", later).unlink()
    assert steps(9, resume="run/iter_6.pth")[-1] == 9
    assert steps(3, restart=True)[-1] == 3
