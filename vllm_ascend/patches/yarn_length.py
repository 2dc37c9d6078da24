"""Lets --max-model-len reach as far as YaRN does.

Cause: vLLM stops at max_position_embeddings, which the usual YaRN override leaves as it is, and
then suggests a variable that turns its check off. Remove when it counts YaRN's factor.
"""

from vllm import envs
from vllm.config import ModelConfig
from vllm.config.speculative import _yarn_cache_positions

verify_length = ModelConfig.get_and_verify_max_len


def _verify_within_yarn(self: ModelConfig, max_model_len: int) -> int:
    reach = _yarn_cache_positions(self.hf_text_config)
    unscaled, _ = self.model_arch_config.derived_max_model_len_and_key
    if reach and max_model_len and max_model_len > unscaled:
        if max_model_len <= reach:
            self.hf_text_config.max_position_embeddings = reach
            self.model_arch_config = self.get_model_arch_config()
        elif not envs.VLLM_ALLOW_LONG_MAX_MODEL_LEN:
            raise ValueError(
                f"--max-model-len {max_model_len} is beyond the {reach} tokens that YaRN gives "
                f"{self.model}. Use at most {reach}, or a larger factor."
            )
    return verify_length(self, max_model_len)


def apply() -> None:
    ModelConfig.get_and_verify_max_len = _verify_within_yarn
