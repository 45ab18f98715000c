"""`tokens ls`, `tokens add` and `tokens rm`."""

import click

from supervisor.cli import output, wording
from supervisor.cli.connecting import connect
from supervisor.cli.options import json_option


@click.group()
def tokens() -> None:
    """Give out tokens that open only one service's endpoint."""


@tokens.command("ls")
@click.argument("service")
@json_option
def show(service: str, as_json: bool) -> None:
    """List a service's tokens."""
    found = connect().tokens(service)
    if as_json:
        output.print_json(found)
    elif found:
        rows = ([each.name, wording.clock(each.created_at), each.created_by] for each in found)
        output.table(["NAME", "ADDED", "BY"], rows)
    else:
        output.show("No tokens yet. `supervisorctl tokens add SERVICE NAME` makes one.")


@tokens.command("add")
@click.argument("service")
@click.argument("name")
@json_option
def add(service: str, name: str, as_json: bool) -> None:
    """Make a token, and print it. It is not shown again."""
    added = connect().add_token(service, name)
    if as_json:
        output.print_json(added)
    else:
        output.write(f"{added.token}\n")
    for warning in added.warnings:
        output.note(f"Warning: {warning}")


@tokens.command("rm")
@click.argument("service")
@click.argument("name")
@json_option
def remove(service: str, name: str, as_json: bool) -> None:
    """Revoke a token at once."""
    removed = connect().remove_token(service, name)
    if as_json:
        output.print_json(removed)
    else:
        output.show(f"The token {removed.name} of {removed.service} is revoked.")
    for warning in removed.warnings:
        output.note(f"Warning: {warning}")
