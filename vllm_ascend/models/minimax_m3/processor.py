"""Keeps a video's timestamps in its prompt.

vLLM's processor writes them from the video's metadata, but does not ask its parser to keep that
with the frames. So its cache of processed media loses them, and the model sees no times.
"""

from typing import Any

from typing_extensions import override
from vllm.models.minimax_m3.common.mm_preprocess import MiniMaxM3VLProcessingInfo
from vllm.multimodal.parse import MultiModalDataParser


class DataParser(MultiModalDataParser):
    @override
    def _get_video_with_metadata(self, video: Any) -> tuple[Any, dict[str, Any]]:
        """Bare frames, such as the profile run's, are still taken."""
        frames, metadata = super()._get_video_with_metadata(video)
        return frames, metadata or {}


class ProcessingInfo(MiniMaxM3VLProcessingInfo):
    @override
    def get_data_parser(self) -> MultiModalDataParser:
        return DataParser(
            video_needs_metadata=True,
            expected_hidden_size=self._get_expected_hidden_size(),
            allow_missing_mm_embeddings=self.allow_missing_mm_embeddings,
        )
