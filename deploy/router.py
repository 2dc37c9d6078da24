"""Runs vllm-router, with its arguments, so that clients need the servers' VLLM_API_KEY.

By itself the router checks no key, and sends its own to the servers for any caller. It can have a
server check each caller's key, but version 0.1.17 has no flag for that.
"""

import os
import sys

from vllm_router.launch_router import launch_router, parse_router_args

if __name__ == "__main__":
    arguments = parse_router_args(sys.argv[1:])
    if not os.environ.get("VLLM_API_KEY"):
        sys.exit("Set VLLM_API_KEY to the key that the servers were started with.")
    if not arguments.decode_urls:
        sys.exit("Name a decode server with --decode: it checks the clients' keys.")
    os.environ["OPENAI_API_KEY"] = os.environ["VLLM_API_KEY"]
    arguments.api_key_validation_urls = [f"{url}/v1/models" for url in arguments.decode_urls]
    launch_router(arguments)
