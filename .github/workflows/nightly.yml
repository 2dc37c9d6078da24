name: Nightly

on:
  schedule:
    - cron: "17 18 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly

jobs:
  software-npu:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for vLLM's CUDA wheels
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: sudo apt-get update && sudo apt-get install --yes numactl
      - run: make install
      # The tests of --nnodes and of data parallelism make network namespaces.
      - run: sudo make nightly

  card:
    name: Atlas ${{ matrix.chip }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { chip: a2, dockerfile: Dockerfile }
          - { chip: a3, dockerfile: Dockerfile.a3 }
    runs-on: [self-hosted, linux, "ascend-${{ matrix.chip }}"]
    timeout-minutes: 360
    env:
      DOCKERFILE: ${{ matrix.dockerfile }}
      IMAGE: vllm-ascend-spec:nightly-${{ matrix.chip }}
      TORCH_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
    steps:
      - uses: actions/checkout@v4
      - name: Build the image
        run: >-
          docker build --file "$DOCKERFILE" --target test --tag "$IMAGE"
          --build-arg TORCH_INDEX_URL .
      # Both steps fail without a card.
      - name: Check the card
        run: docker/run.sh --network bridge "$IMAGE" vllm-ascend check
      - name: Run tests/e2e, with the full-size cases
        run: >-
          docker/run.sh --network bridge --volume huggingface:/root/.cache/huggingface
          --volume modelscope:/root/.cache/modelscope "$IMAGE"
