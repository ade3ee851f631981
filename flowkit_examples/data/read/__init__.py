"""Decoding users' files. `kinds` says which of the readers below suits a path.

- `pictures`: `video`, `image`, `tiff` and `picture_arrays` give pages for `framing` to fit.
- `audio`: samples and spectrograms.
- `vectors`, `series` and `labels`: `delimited` gives rows, `headers` finds the data among them,
  `columns` and `clocks` say what each column is for, and `forms` gathers the series.
"""
