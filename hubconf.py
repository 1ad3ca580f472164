"""Entry points for ``torch.hub.load``, such as scformer_s. They need only PyTorch."""

import functools
import pathlib
import typing

from mmscformer.backbones import iformer, scformer

dependencies = ["torch"]
_STARTERS = pathlib.Path(__file__).parent / "mmscformer/checkpoint/starters"


def _scformer(arch: str, pretrained: bool = False, **options: typing.Any) -> scformer.SCFormer:
    model = scformer.SCFormer(arch, **options)
    if pretrained:
        scformer.load_weights(model, _STARTERS / f"scformer_{arch}.pth")
    return model


def _iformer(arch: str, pretrained: bool = False, **options: typing.Any) -> iformer.IFormer:
    if pretrained:
        raise ValueError("iFormer has no starter weights. Leave pretrained out.")
    return iformer.IFormer(arch, **options)


def _register(name: str, build: functools.partial[typing.Any], description: str) -> None:
    build.__doc__ = description
    globals()[name] = build


for _arch in scformer.SCFORMER_VARIANTS:
    _about = f"SCFormer-{_arch.upper()}. pretrained=True loads its starter weights."
    _about += f"\n\n{scformer.SCFormer.__doc__}"
    _register(f"scformer_{_arch}", functools.partial(_scformer, _arch), _about)
for _arch in iformer.IFORMER_VARIANTS:
    _about = f"iFormer-{_arch.upper()}.\n\n{iformer.IFormer.__doc__}"
    _register(f"iformer_{_arch}", functools.partial(_iformer, _arch), _about)
