"""Labelled examples as text, before tokenising."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Examples:
    first: list[str] = field(default_factory=list)
    second: list[str] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    """Each example's place among the data rows that were read, from 1. Skipped rows leave gaps."""
    skipped: Counter[str] = field(default_factory=Counter)
    """Rows left out, by reason."""

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, first: str, second: str, label: int) -> None:
        self.first.append(first)
        self.second.append(second)
        self.labels.append(label)
        self.rows.append(len(self) + self.skipped.total())

    def skipped_summary(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items())
