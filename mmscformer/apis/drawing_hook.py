"""Saves a picture of each test prediction, for ``test --show-dir``."""

from collections.abc import Sequence
from pathlib import Path

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from ..config.datasets import data_paths, leaf_datasets
from ..data.drawing import draw_sheet, refuse_foreign_pictures, save_drawing
from ..data.inputs import output_stems
from ..data.pictures import WHITE_16_BIT, read_picture
from ..engine.checkpoint_format import class_names
from ..engine.distributed import on_main_rank
from ..errors import ConfigError
from ..tasks.interface import DrawSample

_MAX_SIDE = 1600


class DrawPredictionsHook(Hook):
    """Draws each test picture's labels beside its prediction, under the picture's own name."""

    def __init__(self, out_dir: Path, draw_sample: DrawSample) -> None:
        self.out_dir = out_dir
        self.draw_sample = draw_sample

    def before_test(self, runner: Runner) -> None:
        configs = list(leaf_datasets(runner.cfg.test_dataloader))
        self.reading = configs[0].get("ignore_exif", False), configs[0].get("white", WHITE_16_BIT)
        folders = [path.absolute() for each in configs for path in data_paths(each)]
        is_apart = "work_dirs" in self.out_dir.parts  # No export is read from there.
        if not is_apart and any(map(self.out_dir.absolute().is_relative_to, folders)):
            raise ConfigError(
                f"--show-dir {self.out_dir} is among the data. Choose another folder."
            )

        def name_of(path: Path) -> Path:
            below = [path.relative_to(folder) for folder in folders if path.is_relative_to(folder)]
            return below[0] if below and ".." not in below[0].parts else Path(path.name)

        dataset = runner.test_dataloader.dataset
        paths = [dataset.get_data_info(index)["img_path"] for index in range(len(dataset))]
        stems = output_stems(name_of(Path(path).absolute()) for path in paths)
        self.stems = dict(zip(paths, stems, strict=True))
        on_main_rank(lambda: refuse_foreign_pictures(self.out_dir / f"{s}.png" for s in stems))
        self.classes = class_names(dataset) or []

    def after_test_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: object = None,
        outputs: Sequence[BaseDataElement] | None = None,
    ) -> None:
        for sample in outputs or ():
            tiles = self.draw_sample(
                sample, read_picture(sample.img_path, *self.reading), self.classes
            )
            target = self.out_dir / f"{self.stems[sample.img_path]}.png"
            save_drawing(draw_sheet(tiles.items(), len(tiles), _MAX_SIDE), target)
