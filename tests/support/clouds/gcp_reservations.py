"""The loopback Google Cloud's reservations."""

from tests.support.clouds import gcp_data as data
from tests.support.clouds.gcp_data import Refusal


class Reservations:
    """The part of `ComputeApi` that holds them."""

    def __init__(self):
        self.reservations = {}  # by project, zone and name

    def reserve(self, zone, machine_type, count, name, project=data.PROJECT, shape=None, **more):
        properties = {"machineType": machine_type, **(shape or {})}
        self.reservations[project, zone, name] = {
            "name": name,
            "status": "READY",
            "specificReservationRequired": True,
            "specificReservation": {"count": str(count), "instanceProperties": properties},
            **more,
        }

    def _reservation(self, call, project, zone, name):
        if (project, zone, name) not in self.reservations:
            raise data.not_found(f"zones/{zone}/reservations/{name}")
        return self.reservations[project, zone, name]

    def reservation_failure(self, zone, body):
        """Raises what Google refuses at once, and returns what fails in the operation."""
        model = body["scheduling"]["provisioningModel"]
        if not (affinity := body.get("reservationAffinity")):
            return None
        if affinity["consumeReservationType"] == "NO_RESERVATION":
            return None
        [value] = affinity["values"]
        project = value.split("/")[1] if "/" in value else data.PROJECT
        record = self._reservation(None, project, zone, value.rpartition("/")[2])
        if model != ("RESERVATION_BOUND" if record.get("deploymentType") else "STANDARD"):
            raise data.invalid("scheduling.provisioningModel", "It does not suit the reservation.")
        if model == "RESERVATION_BOUND" and "instanceTerminationAction" not in body["scheduling"]:
            raise data.invalid("scheduling", "A termination action is required.")
        held = record["specificReservation"]
        if not _matches(body, held["instanceProperties"], record.get("resourcePolicies", {})):
            return _unmet("No available resources in specified reservations")
        used = sum(
            place == zone and each.get("reservationAffinity") == affinity
            for (place, _), each in self.instances.items()
        )
        if used >= int(held["count"]):
            lack = "does not have available resources for the request."
            return _unmet(f"Specified reservation '{value}' {lack}")
        return None


def _matches(body, properties, policies):
    return (
        body["machineType"].endswith(f"/{properties['machineType']}")
        and [disk["interface"] for disk in body["disks"][1:]]
        == [disk["interface"] for disk in properties.get("localSsds", [])]
        and body.get("minCpuPlatform") == properties.get("minCpuPlatform")
        and body.get("resourcePolicies", []) == list(policies.values())
    )


def _unmet(message):
    return Refusal(412, "CONDITION_NOT_MET", message, in_operation=True)
