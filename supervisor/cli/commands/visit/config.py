"""`ssh-config`."""

import re

import click

from supervisor.cli import output
from supervisor.home import state_folder


@click.command("ssh-config")
@click.option("--domain", default="spot", metavar="NAME", help="Hosts are JOB.NAME. Default: spot.")
@click.option("--connect", "host", hidden=True)
def ssh_config(domain: str, host: str | None) -> None:
    """Print an entry for ~/.ssh/config.

    With it, `ssh JOB.spot` enters a job's machine, as do rsync, sftp and editors. Another node is
    node1.JOB.spot. Give each deployment a --domain of its own.
    """
    from supervisor.cli.commands.visit import entry

    if not re.fullmatch("[a-z][a-z0-9-]{0,39}", domain):
        raise click.BadParameter("use up to 40 of a-z, 0-9 and '-'", param_hint="--domain")
    folder = state_folder() / "ssh" / domain
    if host is None:
        text = entry.text(folder, domain)
        entry.prepare(folder)
        output.write(text)
    else:
        entry.carry(folder, host, domain)
