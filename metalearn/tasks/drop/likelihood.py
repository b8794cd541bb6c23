"""The number-aware model's marginal likelihood of an answer, and its best derivation.

p(answer) = sum over its derivations d of p(d's way of answering) p(d | that way)
"""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from metalearn.model.reasoning import ReasoningLogits
from metalearn.tasks.drop.derivations import MOST_SPANS, Entry
from metalearn.tasks.drop.sums import FORMS, MOST_TERMS
from metalearn.tasks.qa.spans import best_span

_NEVER = -1e9
# An operand has two logits: for a term like the others, and for the odd one out in a + b - c.
_ROLES = [[int(sign < 0 and len(form) > 2) for sign in form] for form in FORMS]
_UNTAGGED = 5.0  # the fixed logit of no tag, so that a new head starts by tagging little


def log_likelihood(logits: Tensor, table: Tensor) -> Tensor:
    """Return each window's log-probability of the gold answer, summed over its derivations.

    `table` is [window, row, column], with -1 in its padding rows.
    """
    heads = ReasoningLogits.split(logits.double())
    what, *columns = table.unbind(-1)
    regions = _regions(heads, table)

    def of(values: Tensor, column: int) -> Tensor:
        return values.gather(1, columns[column].clamp(0, values.shape[1] - 1))

    given_way = torch.zeros_like(what, dtype=torch.double)
    for way, scores in ((Entry.PASSAGE_SPAN, heads.passage), (Entry.QUESTION_SPAN, heads.question)):
        starts, ends = _span_log_probabilities(scores, regions[way]).unbind(-1)
        given_way = torch.where(what == way, of(starts, 0) + of(ends, 1), given_way)
    given_way = torch.where(what == Entry.COUNT, of(heads.count.log_softmax(-1), 0), given_way)
    operands = _operand_logits(heads, table)
    negative = of(heads.negative.log_softmax(-1), 0)
    for form, roles in enumerate(_ROLES, start=Entry.SUM):
        chosen = sum(of(heads.operands[..., role], 1 + term) for term, role in enumerate(roles))
        given_way = torch.where(
            what == form, negative + chosen - _normaliser(operands, roles)[:, None], given_way
        )

    ways = heads.way.log_softmax(-1)
    tagged = what == Entry.TAGS
    each = ways.gather(1, what.clamp(0, Entry.ELSEWHERE)) + given_way
    each = each.masked_fill((what < 0) | (what > Entry.ELSEWHERE) | tagged, _NEVER)
    tagging = (ways[:, Entry.TAGS] + _all_taggings(heads, table, regions)).masked_fill(
        ~tagged.any(1), _NEVER
    )
    return torch.cat([each, tagging[:, None]], 1).logsumexp(1).float()


def best_derivation(logits: Tensor, table: Tensor) -> Tensor:
    """Return each window's best derivation as [log p(way), log p(derivation), way, *choices].

    The choices are padded with -1. A span is its first and last token. A sum is whether it is
    negative, then its operands' indexes.
    """
    heads = ReasoningLogits.split(logits)
    regions = _regions(heads, table)
    bounds = table[:, 0, 1:].unbind(-1)
    operands = pad(_operand_logits(heads, table), (0, 0, 0, MOST_TERMS), value=_NEVER)
    indexes = pad(table[..., 2], (0, MOST_TERMS))
    # For each way in turn: its best choices, and their log-probability given that way.
    choices, given_way = [], []
    for scores, region, limits in (
        (heads.passage, regions[Entry.PASSAGE_SPAN], bounds[2:]),
        (heads.question, regions[Entry.QUESTION_SPAN], bounds[:2]),
    ):
        first, last, of_span = best_span(_span_log_probabilities(scores, region), *limits)
        choices.append(torch.stack([first, last], 1))
        given_way.append(of_span)
    of_tags = pad(heads.tags, (0, 1), value=_UNTAGGED).log_softmax(-1).amax(-1)
    of_count, count = heads.count.log_softmax(-1).max(-1)
    choices += [tags := _tagged_spans(heads, regions), count[:, None]]
    given_way += [(of_tags * regions[Entry.TAGS]).sum(1), of_count]
    of_sign, negative = heads.negative.log_softmax(-1).max(-1)
    for roles in _ROLES:
        of_terms, rows = _best_terms(operands, roles)
        choices.append(torch.cat([negative[:, None], indexes.gather(1, rows)], 1))
        given_way.append(of_sign + of_terms - _normaliser(operands.double(), roles).float())

    ways = heads.way.log_softmax(-1)[:, : Entry.ELSEWHERE]
    ways[:, Entry.TAGS].masked_fill_(tags[:, 0] < 0, _NEVER)
    for form, roles in enumerate(_ROLES, start=Entry.SUM):
        ways[:, form].masked_fill_((table[..., 0] == Entry.OPERAND).sum(1) < len(roles), _NEVER)
    score, way = ways.max(-1)
    filled = torch.stack(
        [pad(choice, (0, 2 * MOST_SPANS - choice.shape[1]), value=-1) for choice in choices], 1
    )
    chosen = torch.arange(len(way), device=way.device), way
    whole = score + torch.stack(given_way, 1)[chosen]
    return torch.cat([torch.stack([score, whole, way], 1), filled[chosen]], 1)


def _span_log_probabilities(scores: Tensor, region: Tensor) -> Tensor:
    return scores.masked_fill(~region[..., None], _NEVER).log_softmax(1)


def _regions(heads: ReasoningLogits, table: Tensor) -> dict[Entry, Tensor]:
    """Return a mask of the tokens that each way of answering may select."""
    places = torch.arange(heads.passage.shape[1], device=table.device)
    question, passage = (
        (places >= table[:, :1, at]) & (places <= table[:, :1, at + 1]) for at in (1, 3)
    )
    return {
        Entry.PASSAGE_SPAN: passage,
        Entry.QUESTION_SPAN: question,
        Entry.TAGS: passage | question,
    }


def _operand_logits(heads: ReasoningLogits, table: Tensor) -> Tensor:
    """Return logits of shape [window, row, role], masked in the rows that are not operands."""
    slots = table[..., 1:2].clamp(0, heads.operands.shape[1] - 1).expand(-1, -1, 2)
    return heads.operands.gather(1, slots).masked_fill(table[..., :1] != Entry.OPERAND, _NEVER)


def _normaliser(operands: Tensor, roles: list[int]) -> Tensor:
    """Return the log-sum-exp of the scores of all choices of distinct operands for the roles."""
    peak = operands.detach().amax((1, 2))
    weights = (operands - peak[:, None, None]).exp()
    total = torch.zeros_like(peak)
    for order in sorted(set(itertools.permutations(roles))):
        before = torch.ones_like(weights[..., 0])
        for role in order:
            up_to_here = (weights[..., role] * before).cumsum(1)
            before = pad(up_to_here, (1, -1))
        total = total + up_to_here[:, -1]
    return total.clamp(min=1e-150).log() + len(roles) * peak


def _best_terms(operands: Tensor, roles: list[int]) -> tuple[Tensor, Tensor]:
    """Return the summed logits, and the table rows, of the best distinct operands for the roles.

    Each must be among the three best for its own role, so only those are tried.
    """
    logits, rows = operands.topk(MOST_TERMS, dim=1)
    ranks = torch.cartesian_prod(*[torch.arange(MOST_TERMS, device=rows.device)] * len(roles)).view(
        -1, len(roles)
    )
    scores, choices = logits[:, ranks, roles].sum(-1), rows[:, ranks, roles]
    repeats = (choices[..., None] == choices[..., None, :]).sum((-1, -2)) > len(roles)
    score, best = scores.masked_fill(repeats, -torch.inf).max(1)
    return score, choices[torch.arange(len(rows), device=rows.device), best]


def _all_taggings(heads: ReasoningLogits, table: Tensor, regions: dict[Entry, Tensor]) -> Tensor:
    """Return the log-probability of tagging one or more mentions of each gold span, and no more.

    Mentions do not overlap, so relative to tagging nothing, each span's odds are prod(1 + a
    mention's odds) - 1.
    """
    odds = (heads.tags - _UNTAGGED).masked_fill(~regions[Entry.TAGS][..., None], -50)
    nothing = -pad(odds, (0, 1)).logsumexp(-1).sum(1)
    tagged = table[..., 0] == Entry.TAGS
    first, last, which = (table[..., 1:4] * tagged[..., None]).unbind(-1)
    begins, inside = odds[..., 0], odds[..., 1].cumsum(1)
    mentions = (
        softplus(begins.gather(1, first) + inside.gather(1, last) - inside.gather(1, first))
        * tagged
    )
    empty = mentions.new_zeros(len(table), MOST_SPANS)
    totals = empty.scatter_add(1, which, mentions)
    held = empty.scatter_add(1, which, tagged.double()) > 0
    totals = torch.where(held, totals.clamp(min=1e-150), 1.0)
    return nothing + ((totals + (-(-totals).expm1()).log()) * held).sum(1)


def _tagged_spans(heads: ReasoningLogits, regions: dict[Entry, Tensor]) -> Tensor:
    """Return the first and last token of up to MOST_SPANS tagged spans, padded with -1."""
    tags = pad(heads.tags, (0, 1), value=_UNTAGGED).argmax(-1)
    tagged = (tags < 2) & regions[Entry.TAGS]
    starts = tagged & ((tags == 0) | ~pad(tagged, (1, -1)))
    ends = tagged & (pad(starts, (-1, 1)) | ~pad(tagged, (-1, 1)))
    length = tags.shape[1]
    places = torch.where(
        torch.stack([starts, ends], -1), torch.arange(length, device=tags.device)[:, None], length
    )
    first_few = pad(places, (0, 0, 0, MOST_SPANS), value=length).sort(1).values[:, :MOST_SPANS]
    return first_few.masked_fill(first_few == length, -1).flatten(1)
