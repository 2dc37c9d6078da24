"""A draft may score only some of the target's tokens. vLLM scatters its logits among the rest."""

import torch
import torch.nn.functional as F
from torch import Tensor


class ReducedVocabulary:
    def __init__(self, offsets: Tensor, vocab_size: int) -> None:
        """`offsets` is the checkpoint's d2t: how far each draft id lies below its token."""
        size = len(offsets)
        ids = torch.arange(size)
        tokens, columns = ids + offsets.cpu(), torch.full((vocab_size,), size)
        columns[tokens] = ids
        self._tokens, self._columns = tokens.to(offsets.device), columns.to(offsets.device)

    def tokens(self, ids: Tensor) -> Tensor:
        return self._tokens.index_select(0, ids)

    def widen(self, logits: Tensor) -> Tensor:
        """Only probabilistic drafts need this: verification compares them token by token."""
        return F.pad(logits, (0, 1), value=-torch.inf).index_select(-1, self._columns)
