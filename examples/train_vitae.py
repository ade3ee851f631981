"""Train C-VITAE and write its report. This is ``flowkit-vitae train``, and takes its flags.

With no arguments it learns procedural bodies, so nothing is downloaded::

    python examples/train_vitae.py
    torchrun --nproc-per-node 2 examples/train_vitae.py --data photos --size 64
"""

import sys

from flowkit_examples.launch import vitae

if __name__ == "__main__":
    vitae(["train", *sys.argv[1:]])
