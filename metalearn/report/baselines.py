"""Choosing what a measurement is compared with."""

from collections.abc import Sequence
from operator import attrgetter

from metalearn.report import fairness
from metalearn.report.measurements import Measurement
from metalearn.runs.manifest import CellRecord

_PLAINEST_WAY = "prototypes"


def differences(ours: Measurement, theirs: Measurement) -> list[str]:
    """What makes `theirs` an unfair baseline, in words. Empty if it is a fair one."""
    if ours.rows != theirs.rows:
        return ["the rows that are scored"]
    found = fairness.differences(ours.training, theirs.training)
    pairs = list(zip(ours.evaluations, theirs.evaluations, strict=True))
    if any(one.support != other.support for one, other in pairs):
        found.append("the support rows")
    if not have_same_models(ours, theirs):  # otherwise the way to adapt is what is compared
        first, second = (
            {"adapt": one.adapt, **one.settings, **one.settings.get("training", {})}
            for one in pairs[0]
        )
        if keys := sorted({*fairness.changed_keys(first, second)} - {"training", "save_model"}):
            found.append(f"fine-tuning on the support rows ({', '.join(keys)})")
    return found


def have_same_models(ours: Measurement, theirs: Measurement) -> bool:
    return ours.models == theirs.models


def uses_meta_learning(one: Measurement) -> bool:
    return one.training.train.meta_learns or one.training.finetune.meta_learns


def named_baseline(ours: Measurement, everything: Sequence[Measurement]) -> Measurement | None:
    """The matching measurement of the cell that the grid names, if that has finished."""
    named = [
        one
        for one in everything
        if one.result.cell.name == ours.result.cell.baseline and _is_like(ours, one)
    ]
    return min(named, key=lambda one: one.adapt != ours.adapt, default=None)


def fairest_baseline(ours: Measurement, everything: Sequence[Measurement]) -> Measurement | None:
    """Of the plainer ways to get this figure, a fair one, or else the one that differs least."""
    cell = ours.result.cell
    plainer = [
        one
        for one in everything
        if _is_like(ours, one)
        and _could_be_baseline(cell, one.result.cell)
        and [own.kind for own in one.evaluations] == [own.kind for own in ours.evaluations]
        and _complexity(one) < _complexity(ours)
    ]

    def distance(one: Measurement) -> tuple[object, ...]:
        """What counts against it, with the gravest first. Among equals the best on dev wins."""
        unfair, dev = differences(ours, one), one.result.dev
        return (
            one.rows != ours.rows,
            bool(unfair),
            one.adapt != ours.adapt,
            one.training.train.data != ours.training.train.data,
            len(unfair),
            _complexity(one),
            -len(cell.labels.items() & one.result.cell.labels.items()),
            -dev.mean if dev else 0,
        )

    return min(plainer, key=distance, default=None)


def awaited_baseline(
    ours: Measurement, everything: Sequence[Measurement], unfinished: Sequence[CellRecord]
) -> CellRecord | None:
    """A cell of plain transfer from the same tasks that does not have this figure yet."""
    cell = ours.result.cell
    measured = {one.result.cell.name for one in everything if _is_like(ours, one)}
    awaited = (
        other
        for other in unfinished
        if _could_be_baseline(cell, other)
        and (other.facts.method, other.facts.tasks) == ("supervised", cell.facts.tasks)
        and other.name not in measured
    )
    return next(awaited, None)


def _could_be_baseline(ours: CellRecord, theirs: CellRecord) -> bool:
    """Whether it has the same model and target, and saw the target's labels only if ours did."""
    facts = attrgetter("model", "target", "saw_labels")
    return bool(facts(ours.facts) == facts(theirs.facts))


def _is_like(ours: Measurement, theirs: Measurement) -> bool:
    first, second = (
        (one.on_target, one.shots, one.evaluations[0].metric) for one in (ours, theirs)
    )
    return first == second


def _complexity(one: Measurement) -> tuple[bool, bool, bool, bool]:
    """No transfer comes before plain transfer, and that before meta-learning."""
    train, finetune = one.training.train, one.training.finetune
    return (
        bool(train.methods),
        not train.is_plain,
        not finetune.is_plain,
        one.adapt != _PLAINEST_WAY,
    )
