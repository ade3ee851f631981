"""Finding the diffeomorphism that carries one signal, image or volume onto another."""

from flowkit.registration._register import register

__all__ = ["register"]
