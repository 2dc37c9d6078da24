"""A draft may score only some of the target's tokens. vLLM scatters its logits among the rest."""

import torch
import torch.nn.functional as F
from torch import Tensor


class ReducedVocabulary:
    def __init__(self, offsets: Tensor, vocab_size: int) -> None:
        """`offsets` is the checkpoint's d2t: how far each draft id lies below its token."""
        draft_vocab_size = len(offsets)
        draft_ids = torch.arange(draft_vocab_size)
        token_ids = draft_ids + offsets.cpu()
        # A token that the draft does not score reads the column that `widen` appends.
        columns = torch.full((vocab_size,), draft_vocab_size)
        columns[token_ids] = draft_ids
        self._token_ids = token_ids.to(offsets.device)
        self._columns = columns.to(offsets.device)

    def tokens(self, draft_ids: Tensor) -> Tensor:
        return self._token_ids.index_select(0, draft_ids)

    def widen(self, logits: Tensor) -> Tensor:
        """Only probabilistic drafts need this: verification compares them token by token."""
        return F.pad(logits, (0, 1), value=-torch.inf).index_select(-1, self._columns)
