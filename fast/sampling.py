"""Top-k and then top-p, without sorting the whole vocabulary, which takes a millisecond for 64 rows on an H100."""

from itertools import pairwise

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from .switch import fast_paths_on

# Top-k keeps all tokens that tie with the k-th, so the shortlist is longer than k. Ties past its end are dropped.
SHORTLIST = 1024
MAX_TOP_K = 256


class ShortlistTopP(TopPLogitsWarper):
    """Transformers' two processors, applied to the tokens with the highest scores alone."""

    def __init__(self, top_k: TopKLogitsWarper, top_p: TopPLogitsWarper) -> None:
        super().__init__(top_p.top_p, top_p.filter_value, top_p.min_tokens_to_keep)
        self.top_k = top_k.top_k

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        best_ids = scores.topk(min(SHORTLIST, scores.shape[1]), sorted=False).indices
        ids = best_ids.sort().values  # in their old order, by which top-p settles a tie
        shortlist = TopKLogitsWarper(self.top_k)(input_ids, scores.gather(1, ids))
        shortlist = super().__call__(input_ids, shortlist)
        return torch.full_like(scores, -torch.inf).scatter_(1, ids, shortlist)


def with_shortlist(processors: LogitsProcessorList) -> LogitsProcessorList:
    """The processors, with one in place of top-k and top-p if it has both."""
    for index, (first, second) in enumerate(pairwise(processors)):
        if type(first) is not TopKLogitsWarper or type(second) is not TopPLogitsWarper:
            continue
        both_remove = first.filter_value == second.filter_value == -torch.inf
        if both_remove and first.top_k <= MAX_TOP_K and fast_paths_on():
            return LogitsProcessorList([*processors[:index], ShortlistTopP(first, second), *processors[index + 2 :]])
    return processors
