self-hosted-runner:
  labels: [ascend-a2, ascend-a3]
config-variables: [TORCH_INDEX_URL]
