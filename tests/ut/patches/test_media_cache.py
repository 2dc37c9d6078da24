"""tests/e2e/test_images.py shows the patch at work."""

import inspect

from vllm.multimodal.cache.lru import LruKeyReplicatedSenderCache
from vllm.multimodal.inputs import MultiModalKwargsItem

from tests.support import media


def test_media_cache(checkpoints, configure):
    """vLLM's default cache still takes an item for sent as soon as it has been processed."""
    from vllm.entrypoints.openai.chat_completion import serving

    from vllm_ascend.patches import media_cache

    config = configure(media.write(checkpoints), max_model_len=512)
    assert media_cache.get_cache_type(config) == "lru"
    cache, item = LruKeyReplicatedSenderCache(config.model_config), MultiModalKwargsItem.dummy()
    assert cache.get_and_update_item((item, []), "picture")[0] is item
    assert cache.get_and_update_item(None, "picture")[0] is None
    assert "mm_cache_invalidations" not in inspect.getsource(serving)
