"""Readers of users' files, loaders of public sets, and procedural sets."""

from flowkit_examples.data.read.pictures import read_clips, read_frames, read_images
from flowkit_examples.data.sequences import Clips, Images

__all__ = ["Clips", "Images", "read_clips", "read_frames", "read_images"]
