"""A worker whose last rank reads its weights from a slow disk."""

import time

from vllm.distributed import get_world_group

from vllm_ascend.worker.worker import AscendWorker

CONNECT_TIMEOUT = 6


class SlowWorker(AscendWorker):
    def load_model(self, **options):
        if get_world_group().is_last_rank:
            time.sleep(2 * CONNECT_TIMEOUT)
        super().load_model(**options)
