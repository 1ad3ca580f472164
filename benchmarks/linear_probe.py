"""Scores a ridge classifier on a backbone's frozen features.

    python benchmarks/linear_probe.py data/cifar10 s=starter s=random resnet18.a1_in1k
    python benchmarks/linear_probe.py data/camvid s=starter --dense 11

A model is ARCH=WEIGHTS for SCFormer, or else a timm model.

By default the classifier reads the pooled last feature map. It is fitted on each training folder's
first 100 images, which also choose its penalty, and its top-1 accuracy is taken on all of val/.

With --dense it reads the last three feature maps at stride 8, and classifies each pixel. It is
fitted on every 12th image of train/images and train/masks, and its mIoU is taken on all of val/.

`--draws N` repeats the fit on N disjoint sets of training images, and gives the median.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from probing import in_batches, load_features, probe_parser, read_batch
from sklearn.linear_model import Ridge, RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mmscformer.checkpoint.load_timm import Normalised
from mmscformer.data.class_labels import folder_names
from mmscformer.data.tree import find_images

SIZE, PER_CLASS = 96, 100
FRAME_STEP, DENSE_PENALTY = 12, 1000.0


@torch.no_grad()
def pooled_features(model: Normalised, paths: list[Path], size: int = SIZE) -> np.ndarray:
    """Return the (images, channels) means of the last feature map."""
    pooled = []
    for batch in in_batches(paths):
        feature_maps = model(read_batch(batch, model.mean.device, size))
        pooled.append(feature_maps[-1].float().mean((2, 3)).cpu())
    return torch.cat(pooled).numpy()


def labelled(by_class: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(by_class), np.arange(len(by_class)).repeat(list(map(len, by_class)))


def ridge_top1(train: list[np.ndarray], test: list[np.ndarray]) -> float:
    """Fit to each class's (images, channels) features, and return the accuracy in percent."""
    probe = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 4, 9)))
    probe.fit(*labelled(train))
    return 100 * probe.score(*labelled(test))


def top1_scores(model: Normalised, root: Path, draws: int) -> Iterator[float]:
    """Yield each draw's top-1 accuracy, in percent, for a model from ``load_features``."""
    classes = folder_names(root / "train")
    train, val = (
        [pooled_features(model, find_images(root / split / name)[:count]) for name in classes]
        for split, count in (("train", draws * PER_CLASS), ("val", None))
    )
    for start in range(0, draws * PER_CLASS, PER_CLASS):
        yield ridge_top1([features[start : start + PER_CLASS] for features in train], val)


@torch.no_grad()
def dense_sample(model: Normalised, path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Return an image's (H / 8, W / 8, channels) features, and its (H, W) labels."""
    feature_maps = model(read_batch([path], model.mean.device))[-3:]
    features = torch.cat(
        [F.interpolate(x, feature_maps[0].shape[2:], mode="bilinear") for x in feature_maps], 1
    )
    labels = np.array(Image.open(path.parents[1] / "masks" / f"{path.stem}.png"))
    return features[0].permute(1, 2, 0).float().cpu(), torch.from_numpy(labels).long()


def miou_scores(model: Normalised, root: Path, draws: int, classes: int) -> Iterator[float]:
    """Yield each draw's mIoU, in percent, for a model from ``load_features``."""
    train = find_images(root / "train" / "images")
    val = [dense_sample(model, path) for path in find_images(root / "val" / "images")]
    for draw in range(draws):
        inputs, targets = [], []
        for path in train[draw * FRAME_STEP // draws :: FRAME_STEP]:
            features, labels = dense_sample(model, path)
            labels = labels[::8, ::8]
            inputs.append(features[labels < classes])
            targets.append(F.one_hot(labels[labels < classes], classes).float())
        probe = make_pipeline(StandardScaler(), Ridge(DENSE_PENALTY))
        probe.fit(torch.cat(inputs).numpy(), torch.cat(targets).numpy())
        confusion = torch.zeros(classes, classes)
        for features, labels in val:
            scores = torch.from_numpy(probe.predict(features.flatten(0, 1).numpy()))
            scores = scores.T.reshape(1, classes, *features.shape[:2])
            predicted = F.interpolate(scores, labels.shape, mode="bilinear")[0].max(0).indices
            pairs = (labels * classes + predicted)[labels < classes]
            confusion += pairs.bincount(minlength=classes**2).view(classes, classes)
        union = confusion.sum(0) + confusion.sum(1) - confusion.diag()
        yield 100 * float((confusion.diag() / union).nanmean())


def main() -> None:
    parser = probe_parser(__doc__, "holds train/ and val/")
    parser.add_argument("--draws", type=int, default=1)
    parser.add_argument("--dense", type=int, metavar="CLASSES", help="higher labels are ignored")
    args = parser.parse_args()
    for name in args.models:
        model = load_features(name, args.device)
        if args.dense:
            scores = list(miou_scores(model, args.root, args.draws, args.dense))
        else:
            scores = list(top1_scores(model, args.root, args.draws))
        print(f"{name}: {median(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})", flush=True)


if __name__ == "__main__":
    main()
