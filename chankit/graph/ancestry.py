"""Which steps follow which, through any path, in time and memory linear in the graph."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from chankit.graph.dependencies import Step

# Knowing every ancestor of every step would be quadratic. So each step knows exactly those among
# the `WINDOW` steps before it and, further back, those on its own chain. To miss an ancestor is
# safe: a redundant edge stays, or a buffer is not reused.
WINDOW = 1024
_IN_WINDOW = (1 << WINDOW) - 1


class Ancestry:
    """Steps, known by their indices, are split into chains, along which each follows the last.

    Attributes:
        predecessors: for each step, those that it follows directly and in no other way.
        chains: for each step, the number of its chain.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self.predecessors: list[tuple[int, ...]] = []
        self.chains: list[int] = []
        self._causes = [step._causes for step in steps]
        self._masks: list[int] = []  # Bit k: whether the step k places back is it or an ancestor.
        ends: set[int] = set()
        for step, causes in enumerate(self._causes):
            predecessors = self.latest(causes)
            mask, chain = 1, step
            for earlier in predecessors:
                if step - earlier < WINDOW:
                    mask |= self._masks[earlier] << (step - earlier)
                if chain == step and earlier in ends:
                    ends.remove(earlier)
                    chain = self.chains[earlier]
            ends.add(step)
            self.predecessors.append(predecessors)
            self.chains.append(chain)
            self._masks.append(mask & _IN_WINDOW)

    def latest(self, steps: Collection[int]) -> tuple[int, ...]:
        """Those of `steps` that no other of them is known to follow, last first."""
        if len(steps) < 2:
            return tuple(steps)
        ordered = sorted(steps, reverse=True)
        kept, chains, mask, later = [], set(), 0, ordered[0]
        for step in ordered:
            mask >>= later - step
            chain = self.chains[step]
            if not (mask & 1 or chain in chains or step in self._causes[later]):
                kept.append(step)
            chains.add(chain)
            mask |= self._masks[step]
            later = step
        return tuple(kept)

    def follows(self, step: int, earlier: int) -> bool:
        """Whether `step` is known to follow `earlier`, which comes before it in the program."""
        return len(self.latest((step, earlier))) == 1
