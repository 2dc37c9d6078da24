"""Loaders and classes that a command names. vLLM would look for them only in its workers."""

from collections.abc import Iterator
from importlib.util import find_spec

from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_ascend.checkpoints import releases
from vllm_ascend.deployment.defaults import WORKER
from vllm_ascend.deployment.settings.table import CUDA_LOADERS
from vllm_ascend.errors import sentence_of

PACKAGES = {
    "runai_streamer": "runai_model_streamer",
    "runai_streamer_sharded": "runai_model_streamer",
    "tensorizer": "tensorizer",
}
# These copy a saved state past patches/tensor_check.py, where a release is converted.
WHOLE_STATE_LOADERS = ("runai_streamer_sharded", "sharded_state", "tensorizer")


def causes(config: VllmConfig) -> Iterator[str]:
    yield from _loader_causes(config.load_config, "--load-format")
    yield from _conversion_causes(config.model_config, config.load_config)
    spec = config.speculative_config
    if spec is not None and spec.draft_load_config:
        flag = "--speculative-config.draft_load_config.load_format"
        yield from _loader_causes(spec.draft_load_config, flag)
    if spec is not None and spec.draft_model_config is not None:
        draft_load = spec.draft_load_config or config.load_config
        yield from _conversion_causes(spec.draft_model_config, draft_load)
    parallel = config.parallel_config
    if parallel.worker_cls not in ("auto", WORKER):
        yield from _class_causes("--worker-cls", parallel.worker_cls, base=WORKER)
    if parallel.worker_extension_cls:
        yield from _class_causes("--worker-extension-cls", parallel.worker_extension_cls)
    scheduler_cls = config.scheduler_config.scheduler_cls
    if isinstance(scheduler_cls, str):
        yield from _class_causes("--scheduler-cls", scheduler_cls)


def _loader_causes(load: LoadConfig, flag: str) -> Iterator[str]:
    if load.load_format in CUDA_LOADERS:  # The settings table refuses these.
        return
    package = PACKAGES.get(load.load_format)
    if package and not find_spec(package):
        yield f"{flag} {load.load_format} needs the package {package}. Install it."
        return
    try:
        get_model_loader(load)  # A loader checks its options as it is made.
    except ValueError as error:
        yield (
            f"vLLM cannot make the loader {load.load_format!r}: {sentence_of(error).rstrip('.')}. "
            f"Check {flag} and the loader's extra config."
        )


def _conversion_causes(model: ModelConfig, load: LoadConfig) -> Iterator[str]:
    if load.load_format in WHOLE_STATE_LOADERS and (release := releases.of(model)):
        yield (
            f"The load format {load.load_format} cannot convert {model.model} from "
            f"{' and '.join(release.formats)}. Load the release's own files, with the default one."
        )


def _class_causes(flag: str, name: str, base: str | None = None) -> Iterator[str]:
    try:
        found = resolve_obj_by_qualname(name)
    except (ImportError, AttributeError, ValueError) as error:
        yield f"{flag} {name} cannot be imported ({error}). Remove it, or install its package."
        return
    if base and not issubclass(found, resolve_obj_by_qualname(base)):
        yield f"{flag} {name} cannot drive an NPU. Remove it, or derive it from {base}."
