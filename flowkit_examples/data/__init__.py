"""Readers of users' files, loaders of public sets, and procedural sets."""
