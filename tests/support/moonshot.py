"""Loads the model files that Moonshot publishes with Kimi-K3's weights, on a CPU.

They call fla's GPU kernels, so transformers' plain forms of those take their place.
"""

import contextlib
import importlib
import sys
from types import ModuleType
from unittest import mock

import pytest
import torch
from torch import nn
from transformers.models.kimi_linear import modeling_kimi_linear as hf
from transformers.utils import generic
from transformers.utils.output_capturing import OutputRecorder


class _ShortConvolution(nn.Module):
    def __init__(self, hidden_size, kernel_size, activation):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden_size, 1, kernel_size))
        self.activation = activation

    def forward(self, x, **_):
        return hf.causal_conv1d_fn(x.mT, self.weight[:, 0], activation=self.activation).mT, None


def _chunk_kda(q, k, v, g, beta, A_log, dt_bias, lower_bound, **_):  # noqa: N803
    """fla computes both gates in its kernel."""
    log_decay = lower_bound * torch.sigmoid(A_log.exp()[:, None] * (g + dt_bias.view(g.shape[2:])))
    return hf.recurrent_kimi_delta_attention(
        q, k, v, log_decay, beta.sigmoid(), None, False, use_qk_l2norm_in_kernel=True
    )


def _causal_mask(input_embeds, **_):
    length = input_embeds.shape[1]
    return torch.full((1, 1, length, length), -torch.inf).triu(1)


@contextlib.contextmanager
def modules(folder):
    """Yields the language model's module and the whole model's. They expect transformers 4."""
    fla = mock.Mock(
        ShortConvolution=_ShortConvolution,
        FusedRMSNormGated=hf.KimiLinearRMSNormGated,
        chunk_kda=_chunk_kda,
    )
    package = ModuleType("moonshot")
    package.__path__ = [str(folder)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "moonshot", package)
        for name in ("modules", "ops.kda", "ops.utils.index", "utils"):
            patch.setitem(sys.modules, f"fla.{name}", fla)
        patch.setattr(generic, "OutputRecorder", OutputRecorder, raising=False)
        patch.setattr(torch, "compile", lambda **_: lambda function: function)
        language = importlib.import_module("moonshot.modeling_kimi_linear")
        language.create_causal_mask = _causal_mask
        # It only initialises weights, and would insist on FlashAttention.
        language.KimiPreTrainedModel.post_init = lambda _: None
        yield language, importlib.import_module("moonshot.modeling_kimi_k3")
