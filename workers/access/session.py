"""One command or shell of a visitor, in the job's folder and environment."""

import asyncio
import os
import secrets
import signal
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from workers.access import containers
from workers.access.descriptors import Descriptor
from workers.access.reception import Reception, first_of
from workers.agent import nursery

CUT_SHORT = 255  # as ssh has it
LINGER_S = 1  # after the command's end, for output from what it left in the background

Stream = Literal["stdout", "stderr"]


class Visitor(Protocol):
    async def read(self) -> bytes:
        """Empty at the end."""

    async def write(self, stream: Stream, data: bytes) -> None: ...


class Terminal(NamedTuple):
    kind: str
    columns: int
    rows: int


def farewell(reason: str) -> str:
    return f"spot-supervisor: {reason}, so this visit has ended"


class Session:
    def __init__(
        self, reception: Reception, visit_tag: str, visitor: Visitor, terminal: Terminal | None
    ) -> None:
        self._reception = reception
        self._venue = reception.briefing.venue
        self._tag = f"{visit_tag}{secrets.token_hex(6)}/"
        self._visitor = visitor
        self._terminal = terminal
        self._screen: Descriptor | None = None
        self._code: int | None = None

    async def run(self, command: str | None) -> int:
        """With no command, a shell. If this is cancelled, its processes are killed."""
        reception = self._reception
        try:
            if not reception.closed.is_set():
                await first_of(self._run(command), reception.closed.wait())
        except (OSError, ValueError) as error:
            await self._say(f"spot-supervisor: cannot start the command: {error}")
            return CUT_SHORT
        if self._code is None:
            await self._say(farewell(reception.reason))
            return CUT_SHORT
        return self._code

    def resize(self, columns: int, rows: int) -> None:
        if self._screen:
            self._screen.resize(columns, rows)

    async def _say(self, line: str) -> None:
        text = f"\r\n{line}\r\n" if self._terminal else f"{line}\n"
        await self._visitor.write("stderr", text.encode(errors="replace"))

    async def _run(self, command: str | None) -> None:
        venue, term = self._venue, self._terminal.kind if self._terminal else None
        # No login shell, whose profile would put the machine's PATH before the job's.
        arguments = [] if command is None else ["-c", command]
        with ExitStack() as cleanup:
            if venue.container:
                await containers.running_pid(venue)
                folder, env = Path(self._reception.setup.shared_folder), venue.env
                argv = cleanup.enter_context(
                    containers.entering(venue, folder, arguments, self._tag, term)
                )
            else:
                argv, env = ["bash", *arguments], venue.env | {nursery.TAG_VARIABLE: self._tag}
                env |= {"TERM": term} if term else {}
            code = await self._attend(argv, env, cleanup)
        if code > 128 and venue.container and not await containers.pid_of(venue):
            await self._say(farewell("the job's container has stopped"))
        self._code = code

    async def _attend(self, argv: list[str], env: dict[str, str], cleanup: ExitStack) -> int:
        with ExitStack() as theirs:
            stdin, outputs, ends = self._open_descriptors(cleanup, theirs)
            process = await asyncio.create_subprocess_exec(
                *argv,
                env=env,
                cwd=self._venue.cwd,
                stdin=ends[0],
                stdout=ends[1],
                stderr=ends[2],
                start_new_session=not self._terminal,
                preexec_fn=partial(os.login_tty, 0) if self._terminal else None,
            )

        async def finish() -> None:
            await asyncio.gather(*(self._relay(*pair, process) for pair in outputs.items()))
            await process.wait()

        try:
            await first_of(finish(), self._feed(stdin))
        except BaseException:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await asyncio.to_thread(nursery.kill_all, self._tag)
            raise
        code = await process.wait()
        return 128 - code if code < 0 else code

    def _open_descriptors(
        self, ours: ExitStack, theirs: ExitStack
    ) -> tuple[Descriptor, dict[Stream, Descriptor], list[int]]:
        """Our ends of the command's input and outputs, and its own three."""

        def keep(our_end: int, their_end: int) -> tuple[Descriptor, int]:
            descriptor = Descriptor(our_end)
            ours.callback(descriptor.close)
            theirs.callback(os.close, their_end)
            return descriptor, their_end

        if self._terminal:
            self._screen, end = keep(*os.openpty())
            self.resize(self._terminal.columns, self._terminal.rows)
            return self._screen, {"stdout": self._screen}, [end] * 3
        pairs = keep(*reversed(os.pipe())), keep(*os.pipe()), keep(*os.pipe())
        stdin, stdout, stderr = (descriptor for descriptor, _ in pairs)
        return stdin, {"stdout": stdout, "stderr": stderr}, [end for _, end in pairs]

    async def _feed(self, stdin: Descriptor) -> None:
        """Never returns: the end of the input is not the end of the command."""
        while data := await self._visitor.read():
            with suppress(OSError):  # the command need not read it
                await stdin.write(data)
        if not self._terminal:
            stdin.close()
        await asyncio.Future()

    async def _relay(
        self, stream: Stream, output: Descriptor, process: asyncio.subprocess.Process
    ) -> None:
        """Time spent on a slow visitor does not count against LINGER_S, or output would be lost."""
        loop, patience_s = asyncio.get_running_loop(), float(LINGER_S)
        while patience_s > 0:
            has_ended, began = process.returncode is not None, loop.time()
            try:
                async with asyncio.timeout(patience_s if has_ended else LINGER_S / 4):
                    data = await output.read()
            except TimeoutError:
                data = None
            if has_ended:
                patience_s -= loop.time() - began
            if data == b"":
                return
            if data:
                await self._visitor.write(stream, data)
