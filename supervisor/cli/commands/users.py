"""`users`, `users add` and `users rm`."""

import click

from supervisor.cli import output, wording
from supervisor.cli.connecting import connect
from supervisor.cli.options import json_option
from supervisor.cli.output import Cell
from supervisor.client import User


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def users(context: click.Context, as_json: bool) -> None:
    """List, add and remove users. For admins."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"as_json": as_json}}
        return
    found = connect().users()
    if as_json:
        output.print_json(found)
    elif found:
        output.table(["NAME", "ROLE", "ADDED", "BY"], map(_row, found))
    else:
        output.show("No users yet. `supervisorctl users add NAME` gives someone a token.")


def _row(user: User) -> list[Cell]:
    added = wording.clock(user.created_at) if user.created_at else wording.NOTHING
    return [user.name, "admin" if user.admin else "user", added, user.created_by or wording.NOTHING]


@users.command("add")
@click.argument("name")
@click.option("--admin", is_flag=True, help="May change every job, and manage users and pools.")
@json_option
def add(name: str, admin: bool, as_json: bool) -> None:
    """Add a user, and print their token. It is not shown again."""
    user = connect().add_user(name, admin=admin)
    if as_json:
        output.print_json(user)
    else:
        output.write(f"{user.token}\n")
    for warning in user.json["warnings"]:
        output.note(f"Warning: {warning}")


@users.command("rm")
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Revoke a user's token and close their shells. Their jobs go on."""
    user = connect().remove_user(name)
    if as_json:
        output.print_json(user)
    else:
        output.show(
            f"{user.name}'s token is revoked. Their jobs go on: "
            f"`supervisorctl status --owner {user.name}` lists them."
        )
    for warning in user.json.get("warnings", ()):
        output.note(f"Warning: {warning}")
