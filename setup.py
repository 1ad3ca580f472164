"""The requirements, which depend on what is installed, and the packages, which include configs/."""

import sysconfig
from importlib import metadata

from setuptools import find_packages, setup


def is_installed(*distributions: str) -> bool:
    site = [sysconfig.get_path("purelib")]  # pip hides it from a build's sys.path.
    return any(any(metadata.distributions(name=name, path=site)) for name in distributions)


def mmengine_requirement() -> str:
    """The builds share their files, so asking for a second would overwrite the one that is there.

    mmengine-lite is mmengine without its OpenCV requirement, and is what conda-forge ships. Asking
    for mmengine there brings in opencv-python and NumPy 2, which breaks that environment's torch.
    """
    return "onedl-mmengine" if is_installed("onedl-mmengine") else "mmengine-lite>=0.10"


# mmcv-lite would overwrite a compiled mmcv. The toolboxes refuse 2.2.
MMCV = [] if is_installed("mmcv", "onedl-mmcv") else ["mmcv-lite>=2.1,<2.2"]
# mmengine finds `mmdet::` config bases through pkg_resources, which newer setuptools lacks.
TOOLBOX = ["mmscformer[pictures]", "torchvision>=0.16", "setuptools<81"]
EXTRAS = {
    "pictures": ["simplejpeg>=1.7", "tifffile>=2023.7", "av>=14.1"],
    "det": [*TOOLBOX, "mmdet>=3.3", "pycocotools>=2.0.11"],
    "seg": [*TOOLBOX, "mmsegmentation>=1.2.2", "ftfy", "regex", "pycocotools>=2.0.11"],
    "cls": [*TOOLBOX, "mmpretrain>=1.2"],
    "timm": ["timm>=1.0.15"],
    "export": ["onnx>=1.16", "onnxruntime>=1.18", "safetensors>=0.4"],
    "analysis": ["grad-cam>=1.5", "scikit-learn>=1.3", "timm>=1.0.15"],
    "hub": ["huggingface_hub>=0.23", "requests>=2.28", "safetensors>=0.4"],
    "lite": [*MMCV, "torchvision>=0.16"],
    "all": ["mmscformer[det,seg,cls,timm,export,analysis,hub,lite]"],
}

setup(
    # Only what the backbone needs, so that installing leaves a working environment alone.
    install_requires=["torch>=2.1", "filelock", "packaging", "tqdm", mmengine_requirement()],
    extras_require=EXTRAS,
    packages=[
        *find_packages(include=["mmscformer", "mmscformer.*"]),
        "mmscformer.configs",
        "mmscformer.configs._base_",
        "mmscformer.configs.ablations",
        "mmscformer.configs.examples",
    ],
    package_dir={"mmscformer.configs": "configs"},
    package_data={
        "mmscformer": ["py.typed"],
        "mmscformer.apis": ["*.html"],
        "mmscformer.checkpoint": ["starters/README.md", "starters/*.pth", "starters/heads/*.pth"],
        "mmscformer.experiments": ["*.json"],
        "mmscformer.ops": ["*.npz"],
    },
)
