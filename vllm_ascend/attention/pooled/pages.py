"""What a page holds. It has all that a layer knows of 128 tokens, in this order:

- each token's latents, one for each KV head;
- a pooled key for each group of four tokens;
- a ring with the index states of the last 16 tokens written, each at its position modulo 16.

A group never spans two pages. So the ring always has the start of an unfinished one, and whatever
shares, copies or sends blocks carries it along.

The sparse operator sees a page as rows of a latent's width, and is given only the latents' rows.
The indexer sees it as several small pages, and is given only the one with the pooled keys.
"""

from vllm_ascend.attention.latent.limits import INDEX_SIZE, LATENT_SIZE
from vllm_ascend.device.chips import BLOCK_SIZE

GROUP_SIZE = 4
GROUPS = BLOCK_SIZE // GROUP_SIZE
RING_SIZE = 16
STATE_SIZE = 2 * INDEX_SIZE  # A token's index key, and what else its group is pooled with.
# The rows that the pooled keys and the ring fill. The operator needs a multiple of 16.
INDEX_ROWS = (GROUPS * INDEX_SIZE + RING_SIZE * STATE_SIZE) // LATENT_SIZE
INDEX_PLANE_WIDTH = INDEX_ROWS * LATENT_SIZE // BLOCK_SIZE  # A token's share of those.
# After a step's drafts, the ring must still hold the tokens of the group before them.
MAX_DRAFT_TOKENS = RING_SIZE - (GROUP_SIZE - 1)


def page_rows(num_kv_heads: int) -> int:
    return BLOCK_SIZE * num_kv_heads + INDEX_ROWS
