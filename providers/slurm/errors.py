"""Sorts what Slurm's commands say into the contract's errors. Their exit code says nothing."""

import re
from collections.abc import Callable
from functools import partial

from providers.base import (
    Misconfigured,
    NoCapacity,
    OutcomeUnknown,
    ProviderError,
    QuotaExceeded,
    Throttled,
    Unsupported,
)

MESSAGE_CHARACTERS = 500

# The first that matches decides. The words are those of Slurm's table of errors.
_KINDS: tuple[tuple[str, Callable[[str], ProviderError]], ...] = (
    # The request may have arrived. A site's banner, printed before this, must not hide that.
    (
        r"timed out|timeout|(send|receive|shutdown) failure|zero bytes|unexpected message"
        r"|socket error|connection reset|broken pipe|file descriptor|insane message",
        OutcomeUnknown,
    ),
    (
        r"connect failure|connection (refused|failure)|standby mode|rate limit exceeded"
        r"|temporarily (unable|unavailable)|queue full|MaxJobCount|unable to create job record",
        Throttled,
    ),
    # Before the quotas, whose message these share: no wait makes such a job acceptable.
    (r"(QOS|Assoc)(Min\w+|Max\w*Per(Job|Node)\w*)", Misconfigured),
    (r"violates accounting/QOS policy|usage threshold", partial(QuotaExceeded, scope="family")),
    (
        r"not available (now|\()|nodes are busy|partition in DOWN state|submissions disabled"
        r"|maintenance reservation|reservation (not usable now|is in use)|currently unavailable",
        NoCapacity,
    ),
    (
        r"node configuration is not available|can ?not be satisfied|more processors requested"
        r"|memory required by task",
        Unsupported,
    ),
    (
        r"invalid|denied|not permitted|unrecognized option|ambiguous|requires an argument"
        r"|mutually exclusive|authentication|munge|incompatible|configuration (source|file)"
        r"|not supported|unsupported|dependency problem|nodes not in this partition"
        # A site's own filter gives its reason first, and often no code.
        r"|cli_filter|.; (Batch job submission failed|allocation failure): Unspecified error",
        Misconfigured,
    ),
)


def classify(command: str, stderr: str) -> ProviderError:
    lines = (re.sub(rf"^{command}: (error: |fatal: )?", "", line) for line in stderr.splitlines())
    said = "; ".join(line.strip() for line in lines if line.strip())
    kind = next((k for words, k in _KINDS if re.search(words, said, re.IGNORECASE)), OutcomeUnknown)
    return kind(f"{command}: {presentable(said) or 'it failed without a word'}")


def presentable(text: str) -> str:
    """Sites colour their messages, and the end of a long one is Slurm's own."""
    plain = "".join(filter(str.isprintable, re.sub(r"\x1b\[[0-9;]*m", "", text)))
    return plain[-MESSAGE_CHARACTERS:]
