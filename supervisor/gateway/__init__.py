"""Tunnels from agents, and the visitors who come by them. It needs only `secrets_key`."""
