"""`vllm-ascend plan`: what a server would do, without a card or weights."""
