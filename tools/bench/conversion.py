"""What each rank converts of an FP8 release, and how fast, in the loader that a worker uses."""

import argparse
import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import Tensor
from vllm import EngineArgs
from vllm.config import LoadConfig, VllmConfig
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_ascend import patches
from vllm_ascend.checkpoints.minifloats import FP8, ScaledMatrix
from vllm_ascend.deployment.memory.meta import Member, on_meta

RANKS = 8
TURNS = 5
# DeepSeek-V3.2's experts, in one layer of a Qwen3-MoE that has next to nothing else.
HIDDEN_SIZE = 7168
EXPERT_SIZE = 2048
SPLITS = {"tensor": False, "expert": True}


@contextmanager
def rank_model(config: VllmConfig, rank: int = 0) -> Iterator[torch.nn.Module]:
    """One tensor-parallel rank's model on the host, without its peers, and yet to be loaded."""
    patches.apply("layer_check", "tensor_check")
    with on_meta(config) as copy, set_default_torch_dtype(config.model_config.dtype):
        member = Member(config.parallel_config.tensor_parallel_size, rank)
        vars(parallel_state).update(_WORLD=member, _TP=member, _ETP=member, _EP=member)
        copy.device_config.device = torch.device("cpu")
        yield get_model_loader(LoadConfig()).create_model(copy, copy.model_config)


def load(model: torch.nn.Module, config: VllmConfig) -> Counter[tuple[int, ...]]:
    """Returns the number of weights that were converted, by the shape of their matrix."""
    counts: Counter[tuple[int, ...]] = Counter()
    read = ScaledMatrix.read

    def counting(matrix: ScaledMatrix, box: tuple[slice, ...]) -> Tensor:
        weights = read(matrix, box)
        counts[matrix.shape] += weights.numel()
        return weights

    with mock.patch.object(ScaledMatrix, "read", counting):
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return counts


def _fp8(name: str, rows: int, columns: int) -> dict[str, Tensor]:
    codes = torch.randint(0x7F, (rows, columns), dtype=torch.uint8).view(FP8)
    scales = torch.rand(rows // 128, columns // 128)
    return {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}


def _nvfp4(name: str, rows: int, columns: int) -> dict[str, Tensor]:
    scales = torch.randint(0x7F, (rows, columns // 16), dtype=torch.uint8).view(FP8)
    return {
        f"{name}.weight": torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
        f"{name}.weight_scale": scales,
        f"{name}.weight_scale_2": torch.tensor(0.01),
    }


FORMATS = {
    "FP8": (_fp8, dict(quant_method="fp8", weight_block_size=[128, 128])),
    "NVFP4": (_nvfp4, dict(quant_method="modelopt", quant_algo="NVFP4")),
}


def _write(folder: Path, format_name: str, num_experts: int) -> None:
    quantised, settings = FORMATS[format_name]
    layer = "model.layers.0"
    shapes = {
        "model.embed_tokens": (64, HIDDEN_SIZE),
        "lm_head": (64, HIDDEN_SIZE),
        "model.norm": (HIDDEN_SIZE,),
        f"{layer}.input_layernorm": (HIDDEN_SIZE,),
        f"{layer}.post_attention_layernorm": (HIDDEN_SIZE,),
        f"{layer}.mlp.gate": (num_experts, HIDDEN_SIZE),
        f"{layer}.self_attn.q_norm": (64,),
        f"{layer}.self_attn.k_norm": (64,),
        f"{layer}.self_attn.q_proj": (64 * RANKS, HIDDEN_SIZE),
        f"{layer}.self_attn.k_proj": (64, HIDDEN_SIZE),
        f"{layer}.self_attn.v_proj": (64, HIDDEN_SIZE),
        f"{layer}.self_attn.o_proj": (HIDDEN_SIZE, 64 * RANKS),
    }
    others = {f"{name}.weight": torch.ones(shape).bfloat16() for name, shape in shapes.items()}
    folder.mkdir()
    save_file(others, folder / "others.safetensors")
    matrices = quantised("gate_proj", EXPERT_SIZE, HIDDEN_SIZE)
    matrices |= quantised("up_proj", EXPERT_SIZE, HIDDEN_SIZE)
    matrices |= quantised("down_proj", HIDDEN_SIZE, EXPERT_SIZE)
    for expert in range(num_experts):
        named = {f"{layer}.mlp.experts.{expert}.{name}": part for name, part in matrices.items()}
        save_file(named, folder / f"expert-{expert}.safetensors")
    config = dict(
        architectures=["Qwen3MoeForCausalLM"],
        model_type="qwen3_moe",
        dtype="bfloat16",
        vocab_size=64,
        hidden_size=HIDDEN_SIZE,
        num_hidden_layers=1,
        num_attention_heads=RANKS,
        num_key_value_heads=1,
        head_dim=64,
        num_experts=num_experts,
        num_experts_per_tok=2,
        moe_intermediate_size=EXPERT_SIZE,
        quantization_config=settings,
    )
    (folder / "config.json").write_text(json.dumps(config))


def _measure(folder: Path, split: str) -> tuple[int, float]:
    """The weights that the last rank converts, and the median of its processor's seconds."""
    config = EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        tensor_parallel_size=RANKS,
        enable_expert_parallel=SPLITS[split],
        distributed_executor_backend="mp",
        max_model_len=512,
        use_tqdm_on_load=False,
    ).create_engine_config()
    seconds = []
    with rank_model(config, RANKS - 1) as model:
        count = load(model, config).total()  # This also faults in the parameters' pages.
        for _ in range(TURNS):
            start = time.process_time()
            load(model, config)
            seconds.append(time.process_time() - start)
    return count, statistics.median(seconds)


def run(options: argparse.Namespace) -> None:
    print(f"One rank of {RANKS}, from cached files into the host's memory. Ratios are of ten times")
    print("the experts. A rate is in 10⁹ weights for each second of one core.")
    print(f"{'':<14}{'Share':>7}{'CPU s':>8}{'Ratio':>7}{'Rate':>7}")
    for format_name in FORMATS:
        with tempfile.TemporaryDirectory(dir=options.output) as root:
            small, large = Path(root, "small"), Path(root, "large")
            _write(small, format_name, RANKS)
            _write(large, format_name, 10 * RANKS)
            for split in SPLITS:
                _, small_seconds = _measure(small, split)
                count, seconds = _measure(large, split)
                share = count / (10 * RANKS * 3 * HIDDEN_SIZE * EXPERT_SIZE)
                print(
                    f"{format_name:<7}{split:<7}{share:>7.3f}{small_seconds:>8.3f}"
                    f"{seconds / small_seconds:>7.2f}{count / seconds / 1e9:>7.2f}",
                    flush=True,
                )
