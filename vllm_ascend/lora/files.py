"""What each adapter's files held when it was loaded. The scheduler's process keeps this."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest

NAMES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "adapter_model.pt",
)
Stamps = dict[str, tuple[int, int]]  # Each file's size and time of change.


@dataclass(frozen=True)
class Contents:
    folder: Path
    stamps: Stamps
    digest: str

    @property
    def is_current(self) -> bool:
        return _stamps(self.folder) == self.stamps


_contents_by_id: dict[int, Contents] = {}


def note_loaded(request: LoRARequest) -> None:
    from vllm.lora.utils import get_adapter_absolute_path  # It imports all of the LoRA layers.

    folder = Path(get_adapter_absolute_path(request.path))
    stamps = _stamps(folder)
    digest = hashlib.sha256()
    for name in stamps:
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    if not stamps:  # Only the workers have the adapter.
        digest.update(request.path.encode())
    _contents_by_id[request.lora_int_id] = Contents(folder, stamps, digest.hexdigest()[:32])


def admit(request: LoRARequest, max_cpu_loras: int) -> None:
    """Call it for each new request. Offline, the first one is what loads its adapter."""
    contents = _contents_by_id.get(request.lora_int_id)
    if contents is None or (request.load_inplace and not contents.is_current):
        note_loaded(request)
    elif len(_contents_by_id) > max_cpu_loras and not contents.is_current:
        # A worker reads an evicted adapter again within a step, where an error ends the engine.
        raise VLLMValidationError(
            f"The files of the adapter {request.name} have changed or gone, and "
            f"beyond --max-cpu-loras {max_cpu_loras} adapters are read again. Load it anew."
        )


def digest_of(request: LoRARequest) -> str:
    """The same for the same files, under any name and on any server."""
    if request.lora_int_id not in _contents_by_id:
        note_loaded(request)
    return _contents_by_id[request.lora_int_id].digest


def _stamps(folder: Path) -> Stamps:
    stats = {name: (folder / name).stat() for name in NAMES if (folder / name).is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
