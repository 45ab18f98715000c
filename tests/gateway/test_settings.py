"""What is decided before any connection: the settings, the keys and the ticket."""

import pytest
from click.testing import CliRunner

from supervisor.cli.main import main
from supervisor.files.config import load_config
from supervisor.files.errors import FileError
from workers.agent import venue
from workers.storage import tickets
from workers.storage.tickets import Machine, Ticket


def gateway(tmp_path, text):
    (tmp_path / "config.yaml").write_text(f"gateway: {text}")
    return load_config(None, tmp_path).gateway


@pytest.mark.parametrize(
    ("text", "listens"),
    [
        ("{address: spot.example.com:8471}", ("", 8471)),
        ("{address: [a.example.com:1, b.example.com:2]}", ("", 1)),
        ("{address: 127.0.0.1:8471}", ("127.0.0.1", 8471)),
        ("{address: '[::1]:8471'}", ("::1", 8471)),
        ("{address: spot.example.com:443, listen: 10.0.0.5:8471}", ("10.0.0.5", 8471)),
    ],
)
def test_where_the_gateway_listens(tmp_path, text, listens):
    assert gateway(tmp_path, text).listen_address() == listens


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{address: spot.example.com}", "host:port"),
        ("{address: 8471}", "address"),
        ("{address: 'https://spot.example.com:8471'}", "host:port"),
        ("{address: a..b:8471}", "host:port"),
        ("{address: spot:0}", "host:port"),
        ("{address: 0.0.0.0:8471}", "machines can dial"),
        ("{listen: 0.0.0.0:8471}", "needs an `address`"),
        ("{adress: spot:8471}", "address"),
    ],
)
def test_a_useless_address_is_refused(tmp_path, text, problem):
    with pytest.raises(FileError, match=problem):
        gateway(tmp_path, text)


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["gateway"], "gateway: {address"),
        (["gateway", "--listen", "8471"], "host:port"),
        (["gateway", "--listen", "127.0.0.1:0"], "secrets_key"),
        (["exec", "job", "--", "x" * 40_000], "send it as input"),
        (["exec", "job", "--", "caf\udce9"], "not valid UTF-8"),
        (["ssh-config", "--domain", "a\nProxyCommand x"], "a-z"),
    ],
)
def test_a_command_that_cannot_work_says_so_and_makes_nothing(tmp_path, words, problem):
    result = CliRunner().invoke(main, words, env={"SPOT_HOME": str(tmp_path)})
    assert (result.exit_code, problem in result.stderr) == (2, True), result.stderr
    assert list(tmp_path.iterdir()) == []


def test_no_part_of_a_ticket_can_be_changed():
    key = tickets.ticket_key("secret")
    ticket = Ticket(machine=Machine("j1", "j1-1"), user="ada", visitor_key="k", expires_at=100)
    text = tickets.issue(ticket, key)
    assert tickets.check(text, key.public, now=100) == ticket

    other = Ticket(machine=Machine("j2", "j2-1"), user="ada", visitor_key="k", expires_at=100)
    spliced = f"{tickets.issue(other, key).split('.')[0]}.{text.split('.')[1]}"
    for bad in (spliced, text[:-8], "", ".", tickets.issue(ticket, tickets.gateway_key("secret"))):
        with pytest.raises(tickets.BadTicket):
            tickets.check(bad, key.public, now=0)


def test_each_instance_has_a_key_of_its_own():
    pairs = [(job_key, instance) for job_key in ("a", "b") for instance in ("i-1", "i-2")]
    assert len({tickets.instance_key(*pair).public for pair in pairs}) == 4


def test_a_variable_that_is_not_text_reaches_the_visitors_process():
    place = venue.Venue(cwd="/", env={"RESUME_FROM": "caf\udce9"}, tag="t/")
    briefing = venue.Briefing(until=1, venue=place)
    assert venue.decode(venue.encode(briefing), venue.Briefing) == briefing
