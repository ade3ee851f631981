"""Train the static/dynamic video model: ``flowkit-video train``, as a script for ``torchrun``."""

import sys

from flowkit_examples import launch

if __name__ == "__main__":
    launch.video(["train", *sys.argv[1:]])
