"""The search for the best setting that fits. Estimates propose, and the compiler decides."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from accumax._fit.memory import Memory
from accumax._fit.settings import PLAIN, Estimate, Setting

_DOUBTS = (1, 1.1, 1.3, 2)  # After each miss, the activations are expected to be so many times their estimate.
_HOPE = 0.75  # A setting with fewer multiplications is tried if its activations could be this share of their estimate.
_FAR = 3  # If the least scratch so far is this many times the room, no further setting is compiled before giving up.
_MAX_COMPILES = 6  # Nor is any after this many.
_TINY = 2**23  # Bytes. With less scratch than this, estimates say little and compiles are quick, so all are tried.


class Search:
    """Each compile corrects the estimates, by the ratio of the activations that it found to those expected.

    Args:
        budget: The bytes that a device may hold.
        fixed: The expected bytes of the arguments, and of the results that reuse none of them.
        ratio: How many times the estimate of the activations to expect, before anything has been compiled.
        measure: Compiles the program under a setting.
    """

    def __init__(self, budget: int, fixed: float, ratio: float, measure: Callable[[Setting], Memory]) -> None:
        self._budget, self._fixed, self._first_ratio, self._measure = budget, fixed, ratio, measure
        self.measured: dict[Setting, Memory] = {}
        self._ratios: dict[tuple[bool, bool], float] = {}  # With remat or without, and with tiles or without.

    def fits(self, setting: Setting) -> bool:
        if setting not in self.measured:
            self.measured[setting] = self._measure(setting)
        return self.measured[setting].peak <= self._budget

    def best_of(self, estimates: Sequence[Estimate], last_resorts: Iterator[Setting]) -> Setting | None:
        """Return the setting to run, or None if nothing fits. The estimates are in order, from the best."""
        for estimate in (x for x in estimates if x.setting in self.measured):
            self._learn(estimate)
        for doubt in _DOUBTS:
            untried = [x for x in estimates if x.setting not in self.measured and x.setting != PLAIN]
            if not (estimate := self._first_to_fit(untried, doubt, is_hopeful=doubt == 1)):
                break
            if self._try(estimate):
                return self._improved(estimate, untried).setting
        # The estimates see no way, but they may be wrong about what a remedy saves.
        for setting in itertools.chain([self.smallest(estimates).setting], last_resorts):
            if self.fits(setting):
                return setting
            if self._is_hopeless():
                break
        return None

    def expected_best(self, estimates: Sequence[Estimate]) -> Setting:
        """Choose without compiling."""
        return (self._first_to_fit(estimates, 1, is_hopeful=False) or self.smallest(estimates)).setting

    def smallest(self, estimates: Sequence[Estimate]) -> Estimate:
        """Return the best of those that are expected to need about the least memory."""
        least = min(self._scratch(x, 1) for x in estimates)
        return next(x for x in estimates if self._scratch(x, 1) <= 1.02 * least)

    def _first_to_fit(self, estimates: Sequence[Estimate], doubt: float, is_hopeful: bool) -> Estimate | None:
        room = self._budget - self._fixed
        likely = next((x for x in estimates if self._scratch(x, doubt) <= room), None)
        work = likely.rank[0] if likely else math.inf
        hopes = [x for x in estimates if x.rank[0] < work - 0.02 and self._scratch(x, _HOPE) <= room]
        if not (is_hopeful and hopes):
            return likely
        return min((x for x in hopes if x.rank[0] == hopes[0].rank[0]), key=lambda x: self._scratch(x, 1))

    def _improved(self, fitting: Estimate, others: Sequence[Estimate]) -> Estimate:
        """If the first split has shown that there is room for a clearly better one, compile that too."""
        better = self._first_to_fit([x for x in others if x.rank < fitting.rank], 1, is_hopeful=False)
        if better is None or len(self.measured.keys() - {PLAIN}) > 1:
            return fitting
        size, own_size = (x.setting.size or math.inf for x in (better, fitting))
        is_clearly_better = better.work < fitting.work - 0.02 or (size >= 2 * own_size and PLAIN not in self.measured)
        return better if is_clearly_better and self._try(better) else fitting

    def _try(self, estimate: Estimate) -> bool:
        fits = self.fits(estimate.setting)
        self._learn(estimate)
        return fits

    def _learn(self, estimate: Estimate) -> None:
        memory = self.measured[estimate.setting]
        if math.isinf(memory.peak):  # The compiler itself ran out of memory.
            activations = 2 * max(self._budget - self._fixed, estimate.activations)
        else:
            self._fixed = memory.peak - memory.scratch
            activations = max(memory.scratch - estimate.sums, estimate.activations / 8)
        self._ratios.pop(_remedies(estimate), None)
        self._ratios[_remedies(estimate)] = activations / estimate.activations

    def _scratch(self, estimate: Estimate, doubt: float) -> float:
        latest = next(reversed(self._ratios.values()), self._first_ratio)
        return estimate.sums + doubt * self._ratios.get(_remedies(estimate), latest) * estimate.activations

    def _is_hopeless(self) -> bool:
        least = min(self.measured.values(), key=lambda x: x.peak)
        room = self._budget - (least.peak - least.scratch)
        is_spent = least.scratch > _FAR * room or len(self.measured) >= _MAX_COMPILES
        return room < 0 or (is_spent and least.scratch > _TINY)


def _remedies(estimate: Estimate) -> tuple[bool, bool]:
    return estimate.setting.remat, estimate.setting.max_array_bytes is not None
