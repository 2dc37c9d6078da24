"""What a pooler takes of a card, in place of sampling. Sizes are in bytes."""

from vllm.config import ModelConfig, VllmConfig
from vllm.tasks import PoolingTask
from vllm.utils.torch_utils import get_dtype_size

TOKEN_TASKS: tuple[PoolingTask, ...] = ("token_embed", "token_classify")


def profiled(config: VllmConfig) -> int:
    """vLLM profiles every task of a pooler, and so one that keeps all the rows of a step."""
    return config.scheduler_config.max_num_batched_tokens * _row_bytes(config.model_config)


def reserve(config: VllmConfig) -> int:
    """A task with a result for each token keeps a prompt's chunks, and pools them all at once."""
    model = config.model_config
    scheduler = config.scheduler_config
    if not scheduler.enable_chunked_prefill or _task(model) not in TOKEN_TASKS:
        return 0
    budget = scheduler.max_num_batched_tokens
    chunk = min(scheduler.long_prefill_token_threshold or budget, budget)
    num_unfinished = min(budget // chunk, scheduler.max_num_seqs)
    state_bytes = model.get_hidden_size() * get_dtype_size(model.dtype)
    return num_unfinished * model.max_model_len * (state_bytes + _row_bytes(model))


def _task(model: ModelConfig) -> PoolingTask | None:
    assert model.pooler_config is not None
    # A class with a pooler of its own, such as a reward model's, may have no other tasks.
    tasks = TOKEN_TASKS if model.convert_type == "none" else ("embed", "classify", *TOKEN_TASKS)
    return model.pooler_config.task or model.get_pooling_task(tasks)


def _row_bytes(model: ModelConfig) -> int:
    """A row is cast to the head's dtype. An embedding is then normalised, and a score is small."""
    num_copies = 1 if model.convert_type == "classify" else 2
    return num_copies * model.get_hidden_size() * get_dtype_size(model.head_dtype)
