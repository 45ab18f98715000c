"""Vast.ai: containers on other people's hosts, rented by bid or on demand."""
