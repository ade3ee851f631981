"""A frozen codec's latents in memory, and the random parts of them that training draws."""

import torch
from torch import Tensor

from flowkit_examples.cnf_video.data import Batch, Dataset, padded, ranges
from flowkit_examples.data.sequences import Clips


class Takes:
    """Clips end to end. Consecutive clips of a recording form a take, whose look is one.

    Args:
        values: The frames of all the clips, ``(N, D)``.
        lengths: Each clip's.
        takes: Each clip's take, counted from 0 in order. By default each clip is its own.
        groups: Each clip's group, if the user knows which share a look.
    """

    def __init__(
        self,
        values: Tensor,
        lengths: Tensor,
        takes: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> None:
        self.values, self.lengths, self.groups = values, lengths, groups
        self.starts = lengths.cumsum(0) - lengths
        self.takes = torch.arange(len(lengths)) if takes is None else takes
        count = int(self.takes[-1]) + 1
        self._spans = lengths.new_zeros(count).index_add(0, self.takes, lengths)
        self._firsts = self._spans.cumsum(0) - self._spans
        # The takes sorted by group, and each one's place among those of its group.
        self._group = torch.arange(count)
        if groups is not None:
            self._group = self._group.scatter(0, self.takes, groups)
        self._sorted = self._group.argsort(stable=True)
        self._sizes = self._group.bincount()
        self._offsets = self._sizes.cumsum(0) - self._sizes
        self._places = self._sorted.argsort() - self._offsets[self._group]

    @classmethod
    def of(cls, values: Tensor, data: Dataset, clips: Tensor, most: int) -> "Takes":
        """Join up to ``most`` of these clips wherever one follows another in a recording."""
        takes, joined, before = [-1], 0, None
        for clip in clips.tolist():
            follows = isinstance(data.clips, Clips) and data.clips.starts[clip] > 0
            joined = (joined + 1) % most if follows and before == clip - 1 else 0
            takes.append(takes[-1] + (joined == 0))
            before = clip
        groups = None if data.groups is None else data.groups[clips]
        return cls(values, data.lengths[clips], torch.tensor(takes[1:]), groups)

    def __len__(self) -> int:
        return len(self.lengths)

    def holding(self, values: Tensor) -> "Takes":
        """The same takes, with another vector for each frame."""
        return Takes(values, self.lengths, self.takes, self.groups)

    def batch(self, clips: Tensor) -> Batch:
        return self._cut(self.starts[clips], self.lengths[clips])

    def windows(self, clips: Tensor, generator: torch.Generator) -> Batch:
        """A window as long as each clip, from anywhere in its take."""
        takes, lengths = self.takes[clips], self.lengths[clips]
        offsets = _below(self._spans[takes] - lengths + 1, generator)
        return self._cut(self._firsts[takes] + offsets, lengths)

    def scattered(self, clips: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Frames from all through each clip's take, ``(B, count, D)``."""
        return self._scattered(self.takes[clips], count, generator)

    def same_look(self, clips: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Like :meth:`scattered`, but from another take of the group, if there is one."""
        takes = self.takes[clips]
        group = self._group[takes]
        sizes = self._sizes[group]
        places = (self._places[takes] + 1 + _below(sizes - 1, generator)) % sizes
        return self._scattered(self._sorted[self._offsets[group] + places], count, generator)

    def _scattered(self, takes: Tensor, count: int, generator: torch.Generator) -> Tensor:
        spans = self._spans[takes, None]
        times = (torch.arange(count) * spans + _below(spans.expand(-1, count), generator)) // count
        return self.values[self._firsts[takes, None] + times]

    def _cut(self, starts: Tensor, lengths: Tensor) -> Batch:
        return padded(self.values[ranges(starts, lengths)], lengths)


def _below(limits: Tensor, generator: torch.Generator) -> Tensor:
    """A random whole number below each limit, or 0 for a limit of 0."""
    return torch.randint(2**62, limits.shape, generator=generator) % limits.clamp(min=1)
