"""The published test sets: their layouts, sizes and classes."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from ..data.class_folders import folder_names, labelled_pictures
from ..data.findings import Findings, faults_as_errors, raise_errors
from ..data.imagenet import are_wordnet_ids, is_imagenet
from ..data.pictures import read_picture
from ..errors import ConfigError, DataError
from ..extras import require

SIDE, RESIZED_SIDE = 224, 256
SEVERITIES = ("1", "2", "3", "4", "5")
VALIDATION_PICTURES = 50_000  # Also in each severity of ImageNet-C.
# AlexNet's mean error on each corruption, from Hendrycks and Dietterich (2019).
ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}


def wnids(subset: str = "imagenet") -> list[str]:
    """The WordNet ids of ImageNet's classes in label order, or of imagenet_a's or imagenet_r's."""
    listing = resources.files(require("timm.data")) / "_info" / f"{subset}_synsets.txt"
    return listing.read_text().split()


def output_wnids(classes: Sequence[str] | None, outputs: int) -> list[str]:
    """The id that each of a model's outputs stands for."""
    if classes and are_wordnet_ids(classes):
        return list(classes)
    if is_imagenet(classes, outputs):
        return wnids()
    raise ConfigError(
        f"The robustness sets are labelled with ImageNet's classes, and this model's {outputs} "
        "classes are not those. Give a model trained on ImageNet, or on some of its folders."
    )


class Pictures(Dataset[tuple[Tensor, int]]):
    """``<root>/<wnid>/<picture>`` as 224x224 8-bit RGB, labelled by place in ``classes``."""

    def __init__(self, root: Path, classes: Sequence[str], resize: bool = True) -> None:
        findings = Findings(root)
        self.samples = labelled_pictures(root, classes, findings)
        raise_errors(findings)
        self.root, self.resize = root, resize

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        with faults_as_errors(path):
            # The published figures were measured on the stored pixels, whatever EXIF says.
            image = Image.fromarray(read_picture(path, ignore_exif=True)[..., ::-1])
        transforms = require("torchvision.transforms.functional")
        if self.resize:
            image = transforms.resize(image, RESIZED_SIDE, transforms.InterpolationMode.BICUBIC)
            image = transforms.center_crop(image, SIDE)
        elif image.size != (SIDE, SIDE):
            raise DataError(
                f"{path} is {image.width}x{image.height}, and ImageNet-C's pictures are "
                f"{SIDE}x{SIDE}. Give the published set, not its Tiny or 299-pixel form."
            )
        return transforms.pil_to_tensor(image), label


def corruption_folders(root: Path) -> dict[str, dict[str, Path]]:
    """By corruption and severity. The archives' own folders (blur/, noise/ ...) may lie between."""
    parents = [root, *(root / name for name in folder_names(root) if name not in ALEXNET_ERRORS)]
    found: dict[str, dict[str, Path]] = {}
    for name in ALEXNET_ERRORS:
        for severity in SEVERITIES:
            places = [parent / name / severity for parent in parents]
            if folder := next((place for place in places if place.is_dir()), None):
                found.setdefault(name, {})[severity] = folder
    if not found:
        raise DataError(
            f"{root} holds none of ImageNet-C's 15 corruptions. Expected "
            "<corruption>/<1..5>/<wnid>/<picture>, such as gaussian_noise/1/n01440764/."
        )
    return found
