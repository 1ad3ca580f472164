"""The same as `mmscformer test`."""

import sys

# At the top level, so that spawned data workers import the plugin too.
from mmscformer.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
