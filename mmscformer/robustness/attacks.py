"""Untargeted L-infinity attacks on pictures whose values run from 0 to 1."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Classifier = Callable[[Tensor], Tensor]
RADIUS = 1 / 255


def _ascend(model: Classifier, start: Tensor, clean: Tensor, labels: Tensor, step: float) -> Tensor:
    start = start.detach().requires_grad_()
    with torch.enable_grad():
        loss = F.cross_entropy(model(start), labels, reduction="sum")
    (gradient,) = torch.autograd.grad(loss, start)
    moved = start.detach() + step * gradient.sign()
    return moved.clamp(clean - RADIUS, clean + RADIUS).clamp(0, 1)


def fgsm(model: Classifier, pictures: Tensor, labels: Tensor) -> Tensor:
    return _ascend(model, pictures, pictures, labels, RADIUS)


def pgd(model: Classifier, pictures: Tensor, labels: Tensor, generator: torch.Generator) -> Tensor:
    """Five steps of half the radius, from a uniformly random point of the ball."""
    noise = torch.rand(pictures.shape, generator=generator).to(pictures) * 2 - 1
    attacked = (pictures + RADIUS * noise).clamp(0, 1)
    for _ in range(5):
        attacked = _ascend(model, attacked, pictures, labels, RADIUS / 2)
    return attacked
