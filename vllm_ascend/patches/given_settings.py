"""Shows the settings table a configuration as the user gave it.

Cause: vLLM fills in settings of its own, by model, before any platform hook runs. A hook then
cannot tell them from the user's. Remove when a hook sees the configuration first.
"""

from vllm.config import VllmConfig

from vllm_ascend.deployment.settings.review import reviewing

post_init = VllmConfig.__post_init__


def _review_first(self: VllmConfig) -> None:
    is_copy = bool(self.instance_id)  # vLLM assigns one below, and its copies inherit it.
    if is_copy or self.model_config is None:
        post_init(self)
        return
    with reviewing(self):
        post_init(self)


def apply() -> None:
    VllmConfig.__post_init__ = _review_first
