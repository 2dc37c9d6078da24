"""Each behaviour of the device that the plugin relies on, against plain PyTorch on the host."""

from vllm_ascend.cli.check.probes import (  # noqa: F401
    attention,
    balance,
    batches,
    biased,
    blocks,
    collectives,
    deepseek_v4,
    experts,
    graphs,
    int8,
    kda,
    latent,
    layers,
    lookup,
    mc2,
    pooled,
    qwen4,
    recurrent,
    sampling,
    shards,
    transfer,
    vision,
)
from vllm_ascend.cli.check.probes.base import PROBES, Unavailable, device_recovered, run

__all__ = ["PROBES", "Unavailable", "device_recovered", "run"]
