"""`gateway`: the gateway as a process of its own."""

from pathlib import Path

import click

from supervisor.cli.errors import BadInput, Failure
from supervisor.cli.options import config_option
from supervisor.home import state_folder


@click.command()
@config_option
@click.option("--listen", metavar="HOST:PORT", help="Over the configuration's `gateway.listen`.")
def gateway(config: Path | None, listen: str | None) -> None:
    """Run the gateway alone, in the foreground.

    It needs the daemon's secrets_key, and for services its bucket and token. It needs neither Redis
    nor a daemon. Several can run at once.
    """
    from supervisor.daemon.operations.gateways import sources_apart
    from supervisor.files.config import SECRETS_KEY_FILE, check_address, load_config
    from supervisor.gateway.server import open_listener
    from supervisor.gateway.standalone import run
    from workers.storage.tunnels import split_address

    home = state_folder()
    settings = load_config(config, home)
    if listen is not None:
        try:
            address = split_address(check_address(listen))
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--listen") from None
    elif settings.gateway.address:
        address = settings.gateway.listen_address()
    else:
        raise BadInput("set `gateway: {address: HOST:PORT}` in the configuration, or give --listen")
    # Never a new one, as `serve` would make: no machine would accept that gateway.
    if settings.secrets_key:
        secrets_key = settings.secrets_key.get_secret_value()
    elif (home / SECRETS_KEY_FILE).exists():
        secrets_key = (home / SECRETS_KEY_FILE).read_text().strip()
    else:
        raise BadInput(
            "set `secrets_key` in the configuration to the daemon's, which is in its state "
            f"folder as {SECRETS_KEY_FILE} if it has none configured"
        )
    try:
        listener = open_listener(*address)
    except OSError as error:
        raise Failure(
            f"the gateway cannot listen: {error}; give --listen, or if `serve` has the port, "
            "set `gateway.separate: true`"
        ) from error
    run(listener, secrets_key, sources_apart(settings, home, secrets_key))
