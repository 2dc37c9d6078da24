"""Holds a deployment to what is served, before any weights load."""
