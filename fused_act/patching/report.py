"""What ``fa.patch`` did."""

import collections
import re


class Report:
    """``patched`` lists the names of the fused modules; ``skipped`` maps others' to the reason."""

    def __init__(self) -> None:
        self.patched: list[str] = []
        self.skipped: dict[str, str] = {}
        self._fusions: dict[str, str] = {}

    def _add(self, name: str, fusion: str) -> None:
        self.patched.append(name)
        self._fusions[name] = fusion

    def __repr__(self) -> str:
        """A line for each kind of module, however many layers have one."""
        outcomes = self._fusions | {name: f"skipped: {why}" for name, why in self.skipped.items()}
        groups = collections.defaultdict(list)
        for name, outcome in outcomes.items():
            groups[re.sub(r"\b\d+\b", "*", name), outcome].append(name or "(the model)")
        rows = [("modules", "count", "fused")] + [
            (pattern if len(names) > 1 else names[0], str(len(names)), outcome)
            for (pattern, outcome), names in groups.items()
        ]
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{names:{width}}  {count:>5}  {what}" for names, count, what in rows)
