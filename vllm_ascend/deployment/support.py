"""The features that the plugin serves, as the manual lists them.

models/families.py has the families of models, and settings/ has vLLM's flags.
"""

from vllm_ascend import quantization
from vllm_ascend.attention.kinds import KINDS

# The names are those that refusals/ gives to what it finds in a model.
MODEL_FEATURES = ("text generation", "pooling")
ATTENTION_FEATURES = tuple(dict.fromkeys(name for kind in KINDS for name in kind.features))
ROUTING_FEATURES = (
    "top-k routing",
    "grouped routing",
    "softmax scoring",
    "sigmoid scoring",
    "a routing bias",
    "a routed scaling factor",
    "silu experts",
    "situ experts",
    "swigluoai_uninterleave experts",
    "shared experts",
    "sqrtsoftplus scoring",
    "hash routing",
    "a clamped SwiGLU",
)
METHODS = ("dflash", "dspark", "eagle3", "mtp", "ngram", "ngram_gpu")
FORMATS = ("bfloat16", "float16")
QUANTIZATIONS = quantization.METHODS
BACKENDS = ("CUSTOM", "FLASH_ATTN")
