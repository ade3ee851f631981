"""Frame codecs, which turn each frame into the vector that the flow models, and back.

A codec is one file, with a subclass of ``Codec`` and a ``Settings`` that has a ``name`` and builds
it. It is listed below, and a preset chooses it for a kind of frame. A flag overrides the setting of
its own name.
"""

from typing import Annotated

import pydantic

from flowkit_examples.cnf_video.codecs import autoencoder, base, centroid, sounds, spectrum, vectors

CodecSettings = Annotated[
    base.Settings
    | autoencoder.Settings
    | centroid.Settings
    | sounds.Settings
    | spectrum.Settings
    | vectors.Settings,
    pydantic.Field(discriminator="name"),
]
