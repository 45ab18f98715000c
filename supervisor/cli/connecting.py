"""How a command gets its client."""

from supervisor.cli import output
from supervisor.client import Client, SupervisorError


def connect() -> Client:
    return Client(on_outage=_tell_of_outage)


def _tell_of_outage(error: SupervisorError) -> None:
    output.note(f"Waiting for the daemon: {str(error).partition('; ')[0]}")
