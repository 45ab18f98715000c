"""A failure's reason is a line that says how it ended, followed by the job's last output."""

import re

_COLOUR = re.compile("\x1b\\[[0-9;?]*[A-Za-z]")
_RANK = r"^(?:\[\w+\]: ?)?"  # as PyTorch puts before each line of a traceback
_EXCEPTION = r"(?:\w+\.)*(?:[A-Z]\w*(?:Error|Exception|Interrupt)|Exception)(?::|$)"
# These say that a child failed. The child's own exception, further up, says why.
_LAUNCHERS = ("ChildFailedError", "CalledProcessError")


def lines(reason: str) -> list[str]:
    """At least one, without the job's colours."""
    return _COLOUR.sub("", reason).strip().splitlines() or [""]


def gist(reason: str) -> str:
    """On one line: how it ended, and the exception, or else the output's last line."""
    first, *output = lines(reason)
    raised = _exceptions(output)
    own = [line for line in raised if not line.partition(":")[0].endswith(_LAUNCHERS)]
    return ": ".join([first, *(own or raised or output)[-1:]])


def _exceptions(output: list[str]) -> list[str]:
    """Known by their place after a traceback, or by their name where its start is cut off."""
    found, in_traceback = [], False
    for ranked in output:
        line = re.sub(_RANK, "", ranked)
        if line.startswith("Traceback (most recent call last)"):
            in_traceback = True
        elif re.match(_EXCEPTION, line) or (
            in_traceback and re.match(r"[\w.]*[A-Z]\w*(:|$)", line)
        ):
            found.append(line)
            in_traceback = False
    return found
