import torch


def randomize(module, scale=0.3):
    """Most layers start as the identity, which would pass any test."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(0, scale)
    return module


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)
