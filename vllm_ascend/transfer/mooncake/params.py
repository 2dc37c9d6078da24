"""A request's `kv_transfer_params`, which a proxy writes and any client could."""

import re
from dataclasses import dataclass
from typing import Any

from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import MROPE_POSITION_DELTA_KEY
from vllm.exceptions import VLLMValidationError

from vllm_ascend.transfer.connectors import disaggregated_role, settings_of

Params = dict[str, Any]

# vLLM serves each prompt of a completion, and each of its `n` samples, as a request of its own.
_SAMPLE = re.compile(r"(?:(\d+)_)?(.*)", re.DOTALL)
_PROMPT = re.compile(r"(cmpl-.*)-(\d{1,7})(?:-[0-9a-f]{8})?", re.DOTALL)


@dataclass(frozen=True)
class RequestCheck:
    """For the front end of a server with any connector."""

    role: str | None  # MooncakeConnector's, if that is among them.
    max_model_len: int

    def check(self, sampling_params: SamplingParams) -> None:
        params = (sampling_params.extra_args or {}).get("kv_transfer_params")
        sentence = refusal(params, self.role) if self.role else None
        if sentence := sentence or self._bad_position_delta(params):
            raise VLLMValidationError(sentence, parameter="kv_transfer_params")

    def _bad_position_delta(self, params: object) -> str | None:
        """vLLM adds it to the request's positions beside any connector, even for offloading.

        Its blocks would then spoil the prefix cache, and a large one would end the engine.
        """
        if not isinstance(params, dict) or (delta := params.get(MROPE_POSITION_DELTA_KEY)) is None:
            return None
        name = f"kv_transfer_params.{MROPE_POSITION_DELTA_KEY}"
        if not (self.role and params.get("do_remote_prefill")):
            return f"{name} is only for a request that a prefill server has read. Remove it."
        if not isinstance(delta, int | float) or not abs(delta) <= self.max_model_len:
            return f"{name} is out of range. Pass on what the prefill server returned."
        return None


def request_check(config: VllmConfig) -> RequestCheck | None:
    if not settings_of(config):
        return None
    return RequestCheck(disaggregated_role(config), config.model_config.max_model_len)


def refusal(params: object, role: str) -> str | None:
    """Why a server of this role cannot take a request. vLLM's scheduler would die of most."""
    if params is None:
        params = {}
    if not isinstance(params, dict):
        return "kv_transfer_params must be an object."
    if params.get("do_remote_decode"):
        if role == "kv_consumer" or params.get("do_remote_prefill"):
            return (
                "This request asks a decode server to prefill. Check that the proxy does not have "
                "its prefill and decode servers swapped."
            )
        if not isinstance(name_in(params) or "", str):
            return "kv_transfer_params.transfer_id must be text."
    elif params.get("do_remote_prefill"):
        if role == "kv_producer":
            return (
                "This request asks a prefill server to decode. Check that the proxy does not have "
                "its prefill and decode servers swapped."
            )
        return _missing_source(params)
    elif role == "kv_consumer":
        return (
            "This is a decode server, and the request names no prefill server. Send it through the "
            "proxy, or start this server with the kv_role kv_both to let it prefill too."
        )
    return None


def _missing_source(params: Params) -> str | None:
    needed = {
        "transfer_id": name_in(params),
        "remote_engine_id": params.get("remote_engine_id"),
        "remote_bootstrap_addr": params.get("remote_bootstrap_addr"),
    }
    for key, value in needed.items():
        if not value or not isinstance(value, str):
            return (
                f"kv_transfer_params has no text under {key}. Pass on what the prefill server "
                "returned, or use vllm-router with --kv-connector mooncake."
            )
    return None


def name_in(params: Params) -> Any:
    """A router names the transfer. Under a proxy that does not, the prefill server has."""
    return params.get("transfer_name") or params.get("transfer_id")


def _parts(request_id: str) -> tuple[str, str, str]:
    """The id of the client's request, and which of its prompts and samples this one is."""
    matched = _SAMPLE.fullmatch(request_id)
    assert matched is not None
    sample, parent_id = matched.groups("0")
    if completion := _PROMPT.fullmatch(parent_id):
        return completion[1], completion[2], sample
    return parent_id, "0", sample


def default_name(request_id: str) -> str:
    """The same for all parts of a client's request, since the response names only one transfer."""
    return _parts(request_id)[0]


def transfer_id(name: str, request_id: str) -> str:
    """The same on both servers, and different for each part of a client's request."""
    _, prompt, sample = _parts(request_id)
    return f"{name}/{prompt}/{sample}"
