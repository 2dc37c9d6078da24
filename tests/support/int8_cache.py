"""transformers' models with their latents rounded as the int8 cache rounds them."""

import copy
import functools
from collections import defaultdict

import numpy as np
import torch

from tests.support import quantised

LATENT, TILE = 512, 128
# Of one step between codes. Sums in fp32 differ by about a tenth of this with their order.
NEAR_TIE = 0.01
SAME_SCALES = 1e-5  # Of their sum. One token's differ by about a fiftieth of this with its batch.
MOST_TIES = 4  # Steps between two roundings of one latent. Two tokens' codes are thousands apart.


def _on_latents(model, change):
    changed = copy.deepcopy(model)
    for name, module in changed.named_modules():
        if name.endswith("kv_a_layernorm"):
            module.register_forward_hook(lambda _module, _inputs, latents: change(latents))
    return changed


def with_int8_latents(model):
    def fake(latents):
        return quantised.fake_rows(latents.unflatten(-1, (-1, TILE))).flatten(-2)

    return _on_latents(model, fake)


def with_the_engines_ties(model, rows):
    """Like `with_int8_latents`, but a value halfway between two codes goes as it did in `rows`.

    In any context a few values lie so close to halfway that fp32's last bit decides, and one such
    step moves a log-probability by more than the tests allow. Every scale, and every other code,
    is the reference's own.

    Of two rows for one token, the later counts. vLLM pads a first decode with drafts that run as
    token 0 and are always rejected, so an answer that starts with 0 has its rows written twice.
    """
    rows = rows[::-1]  # Of equal distances, argmin takes the first.
    positions = torch.tensor([position for position, _ in rows])
    stored = torch.frombuffer(bytearray(b"".join(row for _, row in rows)), dtype=torch.int8)
    stored = stored.view(len(rows), -1)
    stored_scales = stored[:, -16:].contiguous().view(torch.float32).nan_to_num(torch.inf)

    def fake(latents):
        tiles = latents.reshape(-1, LATENT // TILE, TILE)
        codes, scales = quantised.rounded_rows(tiles)
        distances = torch.cdist(scales[..., 0], stored_scales, p=1)
        distances.clamp_(min=SAME_SCALES * scales.sum(1))
        distances.masked_fill_(torch.arange(len(tiles))[:, None] != positions, torch.inf)
        theirs = stored[distances.argmin(1), :LATENT].view_as(codes)
        is_fair = (theirs - tiles / scales).abs() < 0.5 + NEAR_TIE
        return (torch.where(is_fair, theirs, codes) * scales).view_as(latents)

    return _on_latents(model, fake)


def _before_dequantising(change):
    """The software NPU runs a graph's operators through this function too."""
    from vllm_ascend.sim.ops import sparse

    dequantize = sparse.dequantize_keys
    sparse.dequantize_keys = lambda rows, dtype: dequantize(change(rows), dtype)


def watch_rows(worker):
    """Records each row that attention reads, with its position in its request."""
    worker.seen_rows = {}

    def note(rows):
        for position, row in enumerate(rows.numpy()):
            worker.seen_rows[position, row.tobytes()] = None
        return rows

    _before_dequantising(note)


def rows_of(engine):
    ranks = engine.on_workers(lambda worker: list(worker.seen_rows))
    return [row for rank in ranks for row in rank]


def repeat_ties(worker):
    """A token that is computed again is read with its first codes, if only ties set them apart.

    The batch decides fp32's last bit and so a tie, and one step can move a draft's logits by 2e-3.
    """
    first_codes = defaultdict(list)

    @functools.cache
    def as_first_rounded(position, stored):
        row = np.frombuffer(stored, np.int8)
        codes, rest = row[:LATENT], row[LATENT:]
        for first in first_codes[position]:
            if np.abs(first.astype(int) - codes).sum() <= MOST_TIES:
                return np.concatenate([first, rest])
        first_codes[position].append(codes)
        return row

    def repeat(rows):
        stored = enumerate(row.tobytes() for row in rows.numpy())
        return torch.from_numpy(np.stack([as_first_rounded(*entry) for entry in stored]))

    _before_dequantising(repeat)


def swap_two_tiles_scales(worker):
    """It is a mild fault: in a random latent those scales differ by about a fifth."""

    def swap(rows):
        return torch.cat([rows[:, :-8], rows[:, -8:].roll(4, dims=1)], dim=1)

    _before_dequantising(swap)
