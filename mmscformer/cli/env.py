"""Show the versions, the device and which ops are in use."""

import argparse

from ..apis.env import describe_environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> None:
    for name, value in describe_environment().items():
        print(f"{name:<16}{value}")
