"""Ships the top-level configs/ inside the package. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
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
        "mmscformer.reproduction": ["*.json"],
        "mmscformer.weights": ["starters/*.pth"],
    },
)
