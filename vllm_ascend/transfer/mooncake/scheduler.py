"""The scheduler's half: what a prefill server computes, and which blocks change hands."""

from dataclasses import asdict, dataclass

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    MooncakeConnectorMetadata,
    MooncakeConnectorScheduler,
    PullReqMeta,
)
from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ascend.lora.files import digest_of
from vllm_ascend.spec_decode.cut_prompts import CutPromptParams
from vllm_ascend.transfer.mooncake.bootstrap import Source, engine_key
from vllm_ascend.transfer.mooncake.handshake import prompt_digest
from vllm_ascend.transfer.mooncake.params import (
    Params,
    default_name,
    name_in,
    refusal,
    transfer_id,
)

logger = init_logger(f"vllm.{__name__}")


@dataclass
class Wanted(PullReqMeta):
    """The blocks that a request on a decode server waits for."""

    prompt_digest: bytes = b""
    worker_urls: tuple[str, ...] = ()  # Those that have been asked to write them.


class Scheduler(MooncakeConnectorScheduler):
    def __init__(self, config: VllmConfig, engine_id: str, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(config, engine_id, kv_cache_config)
        assert config.kv_transfer_config is not None
        self._role = str(config.kv_transfer_config.kv_role)
        self.source: Source | None = None  # The workers tell it, at start-up.
        # The transfer of each request that is being prefilled or held, and the reverse.
        self._transfer_ids: dict[str, str] = {}
        self._taken_ids: set[str] = set()

    @override
    def _prefill_backoff(self) -> int:
        """The decode server needs the last token's logits, so that token is left to it.

        vLLM has both servers compute it unless there is a recurrent state. But a window's oldest
        block may by then have been freed. MTP with several modules leaves a token for each, since
        the last module's cache would otherwise need the token that the decode server will sample.
        """
        return self.vllm_config.num_reprefillable_tokens + 1

    @override
    def _get_remote_prefill_token_count(self, request: Request) -> int:
        """vLLM would load all of a prompt that is too short to cut, with the drafts in its MTP."""
        if self.vllm_config.num_reprefillable_tokens:
            return max(request.num_prompt_tokens - self._prefill_backoff(), 0)
        return super()._get_remote_prefill_token_count(request)

    @override
    def on_new_request(self, request: Request) -> None:
        # vLLM sends even a request that the front end has refused, to let us release its blocks.
        if refusal(request.kv_transfer_params, self._role):
            request.kv_transfer_params = None
        if not request.kv_transfer_params:
            return
        # The samples of one request may share theirs.
        params = request.kv_transfer_params = dict(request.kv_transfer_params)
        if params.get("do_remote_decode"):
            self._begin_prefill(request, params)
        elif params.get("do_remote_prefill"):
            params["transfer_id"] = transfer_id(name_in(params), request.request_id)
            params["remote_engine_id"] = engine_key(
                params["remote_bootstrap_addr"], params["remote_engine_id"]
            )
            params.pop("remote_num_tokens", None)  # Both servers follow `_prefill_backoff`.
            super().on_new_request(request)

    def _begin_prefill(self, request: Request, params: Params) -> None:
        name = name_in(params) or default_name(request.request_id)
        if transfer_id(name, request.request_id) in self._taken_ids:  # A proxy is trying again.
            name = request.request_id
        params["transfer_name"] = name
        params["transfer_id"] = transfer_id(name, request.request_id)
        self._transfer_ids[request.request_id] = params["transfer_id"]
        self._taken_ids.add(params["transfer_id"])
        # From now on the workers keep a pull waiting, however long the queue.
        self._reqs_need_send[request.request_id] = (request, [])

        assert request.prompt_token_ids is not None
        prompt = request.prompt_token_ids[:]
        super().on_new_request(request)
        request.max_tokens = 1  # Further tokens would add blocks that the other server lacks.
        if not request.skip_reading_external_kv:
            _sample_only(request, list(prompt[request.num_prompt_tokens :]))

    @override
    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        if self.is_kv_consumer and request.num_preemptions:
            logger.warning_once(
                "This decode server ran out of KV cache, and prefills the requests that it "
                "preempts. vllm:num_preemptions counts them. Lower --max-num-seqs to avoid it."
            )
        elif self.is_kv_consumer and request.prefix_cache_hit_limit is not None:
            logger.warning_once(
                "This decode server prefills the requests that ask for a prompt's "
                "log-probabilities, since the KV cache does not hold those."
            )
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    @override
    def get_sw_clipped_blocks(
        self, block_ids: tuple[list[int], ...] | list[list[int]]
    ) -> list[list[int]]:
        """Of a recurrent group, only the latest state. vLLM would send the drafts' spares too."""
        clipped = super().get_sw_clipped_blocks(block_ids)
        for index, blocks in enumerate(clipped):
            manager = self.kv_cache_config.transfer_groups[index].manager_config.params
            if blocks and isinstance(manager, MambaManager.Params):
                clipped[index] = [blocks[-1 - manager.num_speculative_blocks]]
        return clipped

    @override
    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> MooncakeConnectorMetadata:
        digests = {}
        for req_id, (request, _, _) in self._reqs_need_recv.items():
            digests[req_id] = _digest(request, self._get_remote_prefill_token_count(request))
        for req_id, (request, block_ids) in self._reqs_need_send.items():
            if block_ids:
                digests[req_id] = _digest(request, request.num_prompt_tokens)
        metadata = super().build_connector_meta(scheduler_output)
        assert isinstance(metadata, MooncakeConnectorMetadata)
        # vLLM keeps these beside the blocks to be sent. Its own checksums are refused.
        metadata.kv_checksums = digests
        for pulls in metadata.reqs_to_recv.values():
            for req_id, pull in pulls.items():
                pulls[req_id] = Wanted(**asdict(pull), prompt_digest=digests[req_id])
        return metadata

    @override
    def request_finished(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, Params | None]:
        """The official plugin's proxy passes what this returns to the decode server."""
        params = request.kv_transfer_params
        is_held, _ = super().request_finished(request, block_ids)
        if not is_held:
            self._forget(request.request_id)
            return False, None
        assert params is not None and self.source is not None
        return True, {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "transfer_name": params["transfer_name"],
            "remote_engine_id": self.source.engine_id,
            "remote_bootstrap_addr": f"http://{self.source.bootstrap_address}",
        }

    @override
    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        super().update_connector_output(connector_output)
        for req_id in connector_output.finished_sending or ():
            self._forget(req_id)

    def _forget(self, req_id: str) -> None:
        if req_id in self._transfer_ids:
            self._taken_ids.remove(self._transfer_ids.pop(req_id))


def _digest(request: Request, num_tokens: int) -> bytes:
    assert request.prompt_token_ids is not None
    adapter = digest_of(request.lora_request).encode() if request.lora_request else b""
    return prompt_digest(request.prompt_token_ids[:num_tokens]) + adapter


def _sample_only(request: Request, cut_token_ids: list[int]) -> None:
    """Makes a prefill server's one token the prompt's next, if it has left that out.

    Nobody reads that token, but EAGLE3 and MTP cache it with the last state. And if it ended the
    request, as a stop token or under a grammar, vLLM would cancel the transfer.
    """
    given = request.sampling_params
    assert given is not None
    request.sampling_params = CutPromptParams(
        cut_token_ids=cut_token_ids,
        max_tokens=1,
        temperature=0,
        allowed_token_ids=cut_token_ids[:1] or None,
        logprobs=given.logprobs,  # The front end expects these.
        logprob_token_ids=given.logprob_token_ids,
        extra_args=given.extra_args,
    )
    request.structured_output_request = None
    request.status = RequestStatus.WAITING
