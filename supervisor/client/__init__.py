"""The Python client, which the commands use too. docs/python.md is its manual.

    client = Client()  # SPOT_HOME, or SPOT_URL and SPOT_TOKEN
    job = client.submit("job.yaml", env={"LR": "3e-4"})
    if client.wait(job.id).state == "succeeded":
        client.pull(job.id, "results")

The names below are public. The modules that they come from are not.
"""

from supervisor.client._client import Client
from supervisor.client._errors import (
    ApiError,
    Conflict,
    Denied,
    InvalidInput,
    NoReply,
    NotFound,
    OutcomeUnknown,
    PullFailed,
    SupervisorError,
    Unreachable,
    WaitTimeout,
)
from supervisor.client._feeds import Feed
from supervisor.client._fleet_records import (
    Acknowledgement,
    Alert,
    AlertTest,
    Cause,
    Cost,
    Costs,
    Delivery,
    Fleet,
    Instance,
    NewToken,
    NewUser,
    NextStep,
    Pool,
    Token,
    User,
)
from supervisor.client._job_records import (
    Attempt,
    Checkpoint,
    Curve,
    Event,
    Job,
    LogPart,
    Metrics,
    Plan,
    Pulled,
    RankBy,
    RankedPool,
    Segment,
    Service,
    Startup,
    Submitted,
)
from supervisor.client._record import Json, Record
from supervisor.client._submission import Submission
from supervisor.client._uploads import Progress

__all__ = [
    "Acknowledgement",
    "Alert",
    "AlertTest",
    "ApiError",
    "Attempt",
    "Cause",
    "Checkpoint",
    "Client",
    "Conflict",
    "Cost",
    "Costs",
    "Curve",
    "Delivery",
    "Denied",
    "Event",
    "Feed",
    "Fleet",
    "Instance",
    "InvalidInput",
    "Job",
    "Json",
    "LogPart",
    "Metrics",
    "NewToken",
    "NewUser",
    "NextStep",
    "NoReply",
    "NotFound",
    "OutcomeUnknown",
    "Plan",
    "Pool",
    "Progress",
    "PullFailed",
    "Pulled",
    "RankBy",
    "RankedPool",
    "Record",
    "Segment",
    "Service",
    "Startup",
    "Submission",
    "Submitted",
    "SupervisorError",
    "Token",
    "Unreachable",
    "User",
    "WaitTimeout",
]
