# Atlas A2, on x86-64 or Arm. docs/install.md has the commands.
ARG BASE=quay.io/ascend/cann:9.2.1-910b-ubuntu22.04-py3.12
FROM ${BASE} AS serve

# triton-ascend compiles its launcher when vLLM first starts. --numa-bind runs numactl. Mooncake
# links the three libraries.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ numactl libcurl4 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH_INDEX_URL
ARG UV_DEFAULT_INDEX
ENV UV_NO_CACHE=1
WORKDIR /opt/vllm-ascend
COPY docker docker
RUN docker/install.sh torch vllm torch_npu triton mooncake
COPY . .
RUN docker/install.sh plugin

ENV TASK_QUEUE_ENABLE=1 OMP_NUM_THREADS=1
ENTRYPOINT ["/opt/vllm-ascend/docker/entrypoint.sh"]
CMD ["vllm-ascend", "check"]

FROM serve AS test
ARG UV_DEFAULT_INDEX
RUN docker/install.sh tests
ENV VLLM_ASCEND_REQUIRE_CARD=1
CMD ["pytest", "tests/e2e", "-m", "nightly or not nightly"]

# The last stage is the default.
FROM serve
