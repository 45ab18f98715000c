"""Follows a page of the manual as its reader would: writes its files and types its commands.

A fence with `title="NAME"` is a file to write, or with `diff` a change to make in it. A `sh` fence
holds commands, whose comments say how they end. A `text` fence is part of what those printed.
"""

import re
import signal
import subprocess
from pathlib import Path

from tests.support.waiting import wait_for

FENCE = re.compile(r'^```(\w+)(?: title="(.+)")?\n((?s:.*?))^```', re.MULTILINE)
VARIES = re.compile(r"local/\w+/small|\d[\d.hms]*")


def in_general(line):
    return " ".join(VARIES.sub("#", line).split())


def lines_missing(shown, printed):
    """The lines of `shown` that `printed` does not have, in that order."""
    rest = [in_general(line) for line in printed.splitlines()]
    missing = []
    for line in shown.splitlines():
        if line.strip() in ("", "..."):
            continue
        if in_general(line) in rest:
            rest = rest[rest.index(in_general(line)) + 1 :]
        else:
            missing.append(line)
    return missing


class Reader:
    """`home` is their `~`, and `clone` is where both of their terminals start."""

    def __init__(self, home, clone, env):
        self.home, self.clone, self.folder = home, clone, clone
        self.env = env | {"HOME": str(home)}
        self.daemon = None
        self.printed = {}  # by command, the last time that it was typed
        self.not_printed = []  # the lines of `text` fences that were not

    def follow(self, text):
        last = ""
        for language, title, body in FENCE.findall(text):
            if language == "diff":
                self._patch(self.folder / title, body)
            elif title:
                (self.folder / title).write_text(body)
            elif language == "sh":
                last = "".join(map(self.type, body.replace("\\\n", " ").splitlines()))
            else:
                assert language == "text", f"a reader would not know what to do with:\n{body}"
                self.not_printed += lines_missing(body, last)

    def type(self, line):
        command, _, comment = (part.strip() for part in line.partition("  # "))
        if command.startswith("cd "):
            self.folder = Path(command.removeprefix("cd ").replace("~", str(self.home)))
            return ""
        if comment == "leave it running":
            self._start_daemon(command)
            return ""

        output = self.home / "terminal.log"
        # The set-up of a cloud is typed in the second terminal.
        folder = self.clone if command.startswith("aws ") else self.folder
        with self._start(command, folder, output) as process:
            try:
                if awaited := re.fullmatch('press Ctrl-C once you see "(.+)"', comment):
                    wait_for(lambda: awaited[1] in output.read_text(), output.read_text, 180)
                    process.send_signal(signal.SIGINT)
                code = process.wait(180)
            finally:
                process.kill()
        self.printed[command] = printed = output.read_text()
        print(f"$ {command}\n{printed}")
        assert code == (130 if awaited else {"": 0, "exits with 1": 1}[comment]), command
        return printed

    def stop_daemon(self):
        """With Ctrl-C."""
        if daemon := self.daemon:
            self.daemon = None
            daemon.send_signal(signal.SIGINT)
            daemon.wait(60)

    def _start_daemon(self, command):
        log = self.home / "daemon.log"
        self.daemon = self._start(command, self.clone, log)

        def answers():
            assert self.daemon.poll() is None, log.read_text()
            with self._start("supervisorctl status", self.clone, self.home / "asked.log") as asked:
                return asked.wait(60) == 0

        wait_for(answers, "the daemon to answer")

    def _start(self, command, folder, output):
        with output.open("w") as file:
            return subprocess.Popen(
                ["bash", "-c", f"exec {command}"],
                cwd=folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

    @staticmethod
    def _patch(path, diff):
        def side(sign):
            lines = diff.splitlines(keepends=True)
            return "".join(line[1:] for line in lines if line[0] in (sign, " "))

        assert path.read_text().count(side("-")) == 1
        path.write_text(path.read_text().replace(side("-"), side("+")))
