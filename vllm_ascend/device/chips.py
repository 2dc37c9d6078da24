"""The chips that the plugin serves."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    name: str
    soc_versions: range  # torch_npu's NpuVariables.h


CHIPS = {
    "a2": Chip("Atlas A2", soc_versions=range(220, 226)),
    "a3": Chip("Atlas A3", soc_versions=range(250, 257)),
}
