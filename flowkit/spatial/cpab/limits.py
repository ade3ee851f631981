"""How long a path may be, and how closely it meets a wall."""

import torch

# A path takes two or three steps for each hop, and a few for each unit of the field's strain.
KERNEL_STEPS = 2**18
VECTORISED_STEPS = 2**13

# A path leaves a simplex when a weight has fallen to about minus this much, so that it cannot stick
# to a wall. The field is continuous, so the error in position is of the order of its square.
SLACK = {torch.float32: 3e-8, torch.float64: 1e-15}


def too_strong(limit: int) -> ValueError:
    return ValueError(
        f"the field is too strong: its paths pass the limit of {limit} hops and steps; "
        "scale theta down, or penalise it with family.prior"
    )
