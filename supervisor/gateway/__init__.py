"""Tunnels from agents, and the visitors and requests that go by them. It needs no daemon."""
