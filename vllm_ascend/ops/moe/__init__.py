"""Mixture of experts, in three steps that know nothing of each other.

routing.py chooses each row's experts. dispatch.py takes the rows to those experts and brings the
results back: by MC2, or from among the rows that gather.py brings. exchange.py decides which steps
do which. A format's method computes the experts: experts.py has the one for floats, and
quantization/ has the others.
"""

from vllm_ascend.ops.moe import experts, runner  # noqa: F401
