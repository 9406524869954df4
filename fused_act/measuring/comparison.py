"""What ``fa.compare`` returns, and how it reads."""

import collections
import re
from dataclasses import dataclass
from typing import NamedTuple

from fused_act.measuring.counting import FUSED, CallCounts
from fused_act.measuring.turns import Timing
from fused_act.patching import Report

# A smaller gain does not survive another run, however quiet this one was.
_LEAST_CHANGE = 0.01
# Rounding alone moves the worst gradient of 30 trained layers in bfloat16 by about half of this.
_LARGE_ERROR = 0.25
# Kernels that add in no fixed order differ from themselves by less.
_LARGEST_JITTER = 0.01


class Mismatch(NamedTuple):
    error: float
    tensor: str  # which has that error


class Figures(NamedTuple):
    timing: Timing
    peak_bytes: tuple[int, int] | None  # of stock and of the other side
    mismatch: Mismatch
    own_mismatch: Mismatch  # between two steps of stock

    @property
    def peak_memory(self) -> float | None:
        return self.peak_bytes and self.peak_bytes[1] / self.peak_bytes[0]


@dataclass(frozen=True, repr=False)
class Comparison:
    """``report`` is that of ``fa.patch``. ``calls`` counts each patched module's calls in one step,
    under "fused" or under the reason why they were declined.
    """

    _figures: Figures
    _was_patched: bool
    report: Report
    calls: CallCounts

    @property
    def time(self) -> float:
        """Patched over stock."""
        return self._figures.timing.ratio

    @property
    def noise(self) -> float:
        """How far stock's time is from its own. A ``time`` within this of 1 shows no change."""
        return self._figures.timing.noise

    @property
    def peak_memory(self) -> float | None:
        """Patched over stock, for what a step allocates. None where that cannot be measured."""
        return self._figures.peak_memory

    @property
    def error(self) -> float:
        """The largest relative error among the result and the gradients."""
        return self._figures.mismatch.error

    @property
    def verdict(self) -> str:
        return " ".join([self._gain(), *self._caveats()])

    def _gain(self) -> str:
        is_fused = any(counts[FUSED] for counts in self.calls.values())
        # The calls are counted in eager mode, so a compiled model may gain without any.
        margin = max(self.noise, _LEAST_CHANGE) * (1 if is_fused else 3)
        change, peak = self.time - 1, (self.peak_memory or 1) - 1
        if abs(change) > margin:
            speed = f"a step takes {abs(change):.1%} {'more' if change > 0 else 'less'} time"
        elif is_fused:
            speed = f"any change in time is too small to tell (under {margin:.1%})"
        else:
            return "No call was fused, so fa.patch gains nothing on this step."
        memory = f", and the peak memory is {abs(peak):.0%} {'higher' if peak > 0 else 'lower'}"
        return f"Patched, {speed}{memory * (abs(peak) > _LEAST_CHANGE)}."

    def _caveats(self) -> list[str]:
        caveats = ["Stock is the model as it was patched already."] * self._was_patched
        own = self._figures.own_mismatch.error
        if own > _LARGEST_JITTER and 3 * own >= self.error:
            causes = "NaNs, a KV cache that grows, or a generator of its own"
            return [
                *caveats,
                f"The error says nothing, since two steps of stock differ by {own:.2g}. "
                f"Does the step have {causes}?",
            ]
        if self.error <= _LARGE_ERROR:
            return caveats
        cause = "FP8, great depth or a router's near ties can cause that"
        return [*caveats, f"The error is large. {cause}: check a short run before you rely on it."]

    def __repr__(self) -> str:
        timing, peaks, mismatch, _ = self._figures
        memory = "is not measured on this device"
        if peaks:
            stock, patched = (f"{each / 2**20:.0f} MiB" for each in peaks)
            memory = f"{self.peak_memory:.3f} of stock ({stock} -> {patched}, beyond the weights)"
        stock, patched = (f"{1e3 * timing.stock * ratio:.4g} ms" for ratio in (1, self.time))
        lines = [
            f"time         {self.time:.3f} of stock ({stock} -> {patched})",
            f"noise        {self.noise:.3f} after {timing.turns} turns",
            f"peak memory  {memory}",
            f"error        {self.error:.2g}" + f", in {mismatch.tensor}" * (self.error != 0),
        ]
        blocks = "\n".join(lines), self.verdict, str(self.report), self._table_of_calls()
        return "\n\n".join(filter(None, blocks))

    def _table_of_calls(self) -> str:
        totals = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
        for name, counts in self.calls.items():
            totals[re.sub(r"\b\d+\b", "*", name) or "(the model)"] += counts
        rows = [("modules", "calls", "in one step")] if totals else []
        for names, counts in totals.items():
            rows += [
                (names, str(count), why if why == FUSED else f"declined: {why}")
                for why, count in counts.most_common()
            ] or [(names, "0", "never called")]
        width = max((len(row[0]) for row in rows), default=0)
        return "\n".join(f"{names:{width}}  {count:>5}  {what}" for names, count, what in rows)
