"""What lookup launches beside a draft."""

from torch import bfloat16, float16, float32, int32, int64

from tools.kernel_check.step import MODEL_LEN, REQUESTS, VOCAB, Step, tensor
from vllm_ascend.kernels.runner.lookup import Proposals, look_up
from vllm_ascend.kernels.runner.lookup_inputs import hide_unproposed


def launch_all() -> None:
    for drafts, positions in ((1, 1), (1, 15), (7, 15)):
        step = Step(positions)
        proposals = Proposals(
            tokens=step.draft_tokens, starts=tensor(int32, REQUESTS), ends=tensor(int32, REQUESTS)
        )
        step.call(hide_unproposed, proposals=proposals)

        caches: list[dict] = [{}]  # Greedy drafts keep no logits.
        for dtype in (bfloat16, float16, float32):
            caches.append({"draft_logits": tensor(dtype, REQUESTS, positions, VOCAB)})
        caches.append(caches[-1] | {"candidates": tensor(int64, REQUESTS, drafts, 16)})  # DFlash2
        for cache in caches:
            step.call(
                look_up,
                proposals=proposals,
                drafts=tensor(int64, REQUESTS, drafts),
                num_steps=positions,
                max_len=MODEL_LEN,
                vocab_size=VOCAB,
                **cache,
            )
