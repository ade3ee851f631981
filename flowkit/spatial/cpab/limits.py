"""What both integrators agree on: how far a path may go, and how closely it meets a wall."""

import torch

MAX_STEPS = 2**18

# A path leaves a simplex when a weight has fallen to about minus this much, so that it cannot stick
# to a wall. The field is continuous, so the error in position is of the order of its square.
SLACK = {torch.float32: 3e-8, torch.float64: 1e-15}


def too_strong() -> ValueError:
    return ValueError(
        f"the field is too strong: a path reached the limit of {MAX_STEPS} hops and steps; "
        "scale theta down, or penalise it with family.prior"
    )
