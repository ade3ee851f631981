"""Continuous piecewise-affine fields and their flows.

``mesh`` cuts space into simplices, and ``family`` holds the public classes. Paths are integrated by
``kernel`` (compiled, on the CPU, driven by ``compiled``) or by ``vectorised`` (plain PyTorch).
"""
