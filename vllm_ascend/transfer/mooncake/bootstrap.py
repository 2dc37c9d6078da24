"""How a decode server finds a prefill server's workers: from the latter's bootstrap server."""

import asyncio
import enum
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx
import msgspec
from vllm import envs
from vllm.config import KVTransferConfig, ParallelConfig, VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_utils import (
    EngineEntry,
    MooncakeBootstrapServer,
)
from vllm.utils.network_utils import get_ip, join_host_port

CONNECT_SECONDS = 2


@dataclass
class Source(KVConnectorHandshakeMetadata):
    """What a decode server must be told, to pull from one engine."""

    engine_id: str
    bootstrap_address: str


def full_engine_id(config: VllmConfig) -> str:
    """It ends in the engine's number of workers and its data-parallel rank."""
    assert config.kv_transfer_config is not None
    parallel = config.parallel_config
    num_workers = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    given = config.kv_transfer_config.engine_id
    return f"{given}_of{num_workers}_dp{parallel.data_parallel_index}"


def is_complete(engine: EngineEntry) -> bool:
    """While a server starts, only some of its stages may be listed, and so only some layers."""
    num_listed = sum(map(len, engine.worker_addr.values()))
    return engine.engine_id.rpartition("_dp")[0].endswith(f"_of{num_listed}")


def engine_key(bootstrap_url: str, engine_id: str) -> str:
    """What a decode server calls an engine.

    The id alone would not do. Tutorials give several servers the same, and vllm-router goes on
    sending a server's old one after it has restarted.
    """
    return f"{bootstrap_url} rank {engine_id.rpartition('_dp')[2]}"


def address_of(config: VllmConfig) -> str:
    """Where this engine's bootstrap server listens. All of its ranks call this together."""
    transfer = config.kv_transfer_config
    assert transfer is not None
    if given := transfer.get_from_extra_config("bootstrap_server_address", None):
        return given
    parallel = config.parallel_config
    host = get_pp_group().broadcast_object(get_tp_group().broadcast_object(get_ip()))
    # Engines behind one front end share the first one's server, which may be on another node.
    has_master = parallel.data_parallel_master_ip != ParallelConfig.data_parallel_master_ip
    if has_master and not parallel.local_engines_only:
        host = parallel.data_parallel_master_ip
    if transfer.kv_port == KVTransferConfig.kv_port:
        return join_host_port(host, envs.VLLM_MOONCAKE_BOOTSTRAP_PORT)
    # The official tutorials start a server for each data-parallel rank, all with one kv_port.
    first_rank = 0
    if parallel.local_engines_only:
        first_rank = parallel.data_parallel_index - (parallel.data_parallel_rank_local or 0)
    return join_host_port(host, transfer.kv_port + first_rank)


def start_server(host: str, port: int) -> MooncakeBootstrapServer:
    """vLLM would listen on every interface."""
    server = MooncakeBootstrapServer(host, port)
    try:
        server.start()
    except OSError as error:
        raise ValueError(
            f"Mooncake's bootstrap server cannot listen at {join_host_port(host, port)}: "
            f"{error.strerror}. Give each prefill server of a node its own kv_port, and set "
            "VLLM_HOST_IP to an address of the node."
        ) from error
    return server


async def list_engines(url: str) -> list[EngineEntry]:
    # The server speaks plain HTTP, and loading certificates would hold up the model's thread.
    transport = httpx.AsyncHTTPTransport(verify=False, retries=2)
    async with httpx.AsyncClient(transport=transport) as client:
        response = await client.get(f"{url}/query", timeout=envs.VLLM_MOONCAKE_CONNECTOR_TIMEOUT)
    by_rank = msgspec.json.decode(response.raise_for_status().content, type=dict[int, EngineEntry])
    return list(filter(is_complete, by_rank.values()))


class Peer(enum.Enum):
    LISTENING = enum.auto()
    DEAD = enum.auto()  # Its host says that nothing listens there.
    SILENT = enum.auto()


async def knock(worker_url: str) -> Peer:
    url = urlsplit(worker_url)
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            _, connection = await asyncio.open_connection(url.hostname, url.port)
    except ConnectionRefusedError:
        return Peer.DEAD
    except OSError:
        return Peer.SILENT
    connection.close()
    return Peer.LISTENING
