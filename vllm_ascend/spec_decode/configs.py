"""Names our proposers without importing them: the API server reads these too."""

from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dflash2.config import DFlash2SpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dspark.config import DSparkSpeculatorConfig


class AscendDFlashConfig(DFlashSpeculatorConfig):
    speculator_class = "vllm_ascend.spec_decode.proposers.AscendDFlashProposer"


class AscendDFlash2Config(DFlash2SpeculatorConfig):
    speculator_class = "vllm_ascend.spec_decode.proposers.AscendDFlash2Proposer"


class AscendDSparkConfig(DSparkSpeculatorConfig):
    speculator_class = "vllm_ascend.spec_decode.proposers.AscendDSparkProposer"
