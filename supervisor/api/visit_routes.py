"""Ways into a job's machine: a ticket for the gateway, or a command through the bucket."""

import base64
import posixpath
import secrets
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Path
from pydantic import BaseModel, Field

from supervisor.api import schemas
from supervisor.api.common import TheCaller, TheContext, TheTarget
from supervisor.daemon.errors import RequestError
from supervisor.daemon.operations import visiting
from supervisor.files.fields import text
from workers.storage.visits import PIECE_BYTES

router = APIRouter(prefix="/v1/jobs/{job}", tags=["visits"])

NO_GATEWAY = 424
MAX_COMMAND_BYTES = 100_000  # with its quoting it is one argument, which Linux holds to 128 KiB
MAX_WORDS = 10_000

Node = Annotated[int, Field(ge=0, le=100_000, description="The machine's rank.")]
Run = Annotated[str, Path(pattern=r"^[a-z0-9-]{1,64}\.[0-9a-f]{24}$")]
Count = Annotated[int, Path(ge=0, le=10**12)]


class VisitRequest(schemas.Request):
    kind: Literal["exec", "ssh", "forward"]
    node: Node = 0
    public_key: str = Field(
        pattern=r"^ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI[A-P][A-Za-z0-9+/]{42}$"
    )
    program: Annotated[str, text(4096)] = Field("", description="Of an exec, for the event.")
    port: int | None = Field(None, ge=1, le=65535, description="Of a forward, for the event.")


class Visit(BaseModel):
    instance: str
    gateways: list[str]
    ticket: str
    expires_at: schemas.Time
    host_key: str


class CommandRequest(schemas.Request):
    command: list[Annotated[str, text(MAX_COMMAND_BYTES)]] = Field(
        min_length=1, max_length=MAX_WORDS, repr=False
    )
    node: Node = 0


class Command(BaseModel):
    run: str


class InputRequest(schemas.Request):
    data: str = Field(max_length=(PIECE_BYTES + 2) // 3 * 4, description="Base64; empty ends it.")


class PulseRequest(schemas.Request):
    read: int = Field(ge=0, le=10**12, description="Pieces of output.")


class Output(BaseModel):
    stdout: str = Field(description="Base64.")
    stderr: str = Field(description="Base64.")
    taken: int = Field(description="Pieces of input that the command has been given.")
    code: int | None = Field(description="In the last piece.")


@router.post("/visits", status_code=201)
def open_visit(
    context: TheContext, caller: TheCaller, target: TheTarget, body: VisitRequest
) -> Visit:
    """A short-lived ticket, with which the holder of `public_key` gets in through a gateway."""
    job = target.with_a_machine().job
    instance = visiting.machine_of(job, body.node)
    gateways = context.gateway.addresses(is_local=instance.offer.provider == "local")
    if not gateways:
        raise HTTPException(
            NO_GATEWAY,
            "this needs a gateway; set `gateway: {address: HOST:PORT}` in the daemon's "
            "configuration to where machines can reach it. `exec` works without one",
        )
    deed = {
        "exec": _ran(body.program),
        "ssh": "connected over SSH",
        "forward": f"forwarded port {body.port}" if body.port else "forwarded a port",
    }[body.kind]
    entry = visiting.Entry(job.id, instance.id, caller.name, f"{deed} on node {body.node}")
    granted = visiting.issue_ticket(context, entry, body.public_key, gateways)
    return Visit(instance=instance.id, gateways=list(gateways), **granted._asdict())


@router.post("/commands", status_code=201)
def start_command(
    context: TheContext, caller: TheCaller, target: TheTarget, body: CommandRequest
) -> Command:
    """Run a command through the bucket. It lives while it gets a pulse every 30 seconds."""
    if sum(len(word.encode()) + 1 for word in body.command) > MAX_COMMAND_BYTES:
        raise RequestError(f"the command is over {MAX_COMMAND_BYTES:,} bytes; send it as input")
    job = target.with_a_machine().job
    instance = visiting.machine_of(job, body.node)
    deed = f"{_ran(body.command[0])} on node {body.node}, through the bucket"
    entry = visiting.Entry(job.id, instance.id, caller.name, deed)
    return Command(run=visiting.order(context, entry, body.command, secrets.token_hex(12)))


@router.put("/commands/{run}/pulse", status_code=204)
def send_pulse(context: TheContext, target: TheTarget, run: Run, body: PulseRequest) -> None:
    """Keep the command alive, and let its output run up to 8 pieces past `read`."""
    visiting.BucketRun(context, target.jobs, run).pulse(body.read)


@router.put("/commands/{run}/input/{number}", status_code=204)
def send_input(
    context: TheContext, target: TheTarget, run: Run, number: Count, body: InputRequest
) -> None:
    """A piece of standard input. Keep `number` below `taken` + 8."""
    try:
        data = base64.b64decode(body.data, validate=True)
    except ValueError:
        raise RequestError("`data` should be base64") from None
    visiting.BucketRun(context, target.jobs, run).feed(number, data)


@router.post("/commands/{run}/output/{number}")
def take_output(context: TheContext, target: TheTarget, run: Run, number: Count) -> Output | None:
    """A piece of output, or null if it is not there yet. The piece before it is deleted."""
    piece = visiting.BucketRun(context, target.jobs, run).take(number)
    if piece is None:
        return None
    stdout, stderr = (base64.b64encode(data).decode() for data in (piece.stdout, piece.stderr))
    return Output(stdout=stdout, stderr=stderr, taken=piece.taken, code=piece.code)


@router.delete("/commands/{run}", status_code=204)
def end_command(context: TheContext, target: TheTarget, run: Run) -> None:
    """Delete what the command left in the bucket. If it still runs, that kills it."""
    visiting.BucketRun(context, target.jobs, run).end()


def _ran(program: str) -> str:
    """Without its arguments, which may hold a secret, for every user can read events."""
    name = posixpath.basename((program.split() or [""])[0]).partition("=")[0][:60]
    return f"ran {name!r}" if name else "ran a command"
