"""`vllm-ascend tune`: times speculative settings on real servers, and chooses one."""
