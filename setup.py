"""What pyproject.toml cannot say: which mmengine to require, and that configs/ ships too."""

import sysconfig
from importlib import metadata

from setuptools import find_packages, setup


def mmengine_requirement() -> str:
    """The builds share their files, so asking for a second would overwrite the one that is there.

    mmengine-lite is mmengine without its OpenCV requirement, and is what conda-forge ships. Asking
    for mmengine there brings in opencv-python and NumPy 2, which breaks that environment's torch.
    """
    site = [sysconfig.get_path("purelib")]  # pip hides it from a build's sys.path.
    has_fork = any(metadata.distributions(name="onedl-mmengine", path=site))
    return "onedl-mmengine" if has_fork else "mmengine-lite>=0.10"


setup(
    # Only what the backbone needs, so that installing leaves a working environment alone.
    install_requires=["torch>=2.1", "filelock", "tqdm", mmengine_requirement()],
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
        "mmscformer.checkpoint": ["starters/*.pth"],
        "mmscformer.experiments": ["*.json"],
        "mmscformer.ops": ["*.npz"],
    },
)
