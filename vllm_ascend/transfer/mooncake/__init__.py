"""Separate prefill and decode servers, on vLLM's MooncakeConnector.

A proxy sends a request to the prefill server, and then to the decode server. That one allocates
blocks and sends a *pull*, and the prefill server writes its own blocks into them.
"""
