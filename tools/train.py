"""The same as `mmscformer train`."""

import sys

# At the top level, so that spawned data workers import the plugin too.
from mmscformer.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
