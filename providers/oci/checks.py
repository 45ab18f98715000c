"""`doctor` for OCI. It only reads, since a launch has no dry run there."""

from contextlib import nullcontext, suppress
from functools import partial

from providers.base import Check, Misconfigured, Needs
from providers.checks import run_check
from providers.oci.account import Account
from providers.oci.api import Model
from providers.oci.errors import NotFound
from providers.oci.events import PREEMPTION, EventStream
from providers.oci.images import Images
from providers.oci.instances import Instances
from providers.oci.offers import Offers
from providers.oci.settings import Settings
from providers.oci.shapes import Shape, Shapes

_POLICY = "Give the daemon's group the policy of deploy/oci"


class _Availability(Model):
    available: float | None = None


class _Action(Model):
    is_enabled: bool | None = None
    stream_id: str | None = None


class _Actions(Model):
    actions: list[_Action]


class _Rule(Model):
    id: str
    display_name: str
    condition: str
    is_enabled: bool
    actions: _Actions | None = None  # a list leaves them out


class Doctor:
    """Looks everything up afresh, so that an old answer cannot hide a new fault."""

    def __init__(self, settings: Settings, deployment: str) -> None:
        self._account = Account(settings, deployment)
        self._shapes = Shapes(self._account)
        self._images = Images(self._account)

    def checks(self) -> list[Check]:
        settings = self._account.settings
        fix = "Save the console's key settings as ~/.oci/config, or set providers.oci.config_file."
        checks = [run_check("oci credentials", self._key, fix, nullcontext())]
        if not checks[0].ok:
            return checks
        probes = [
            ("compartment", self._compartment, f"{_POLICY}; check providers.oci.compartment."),
            ("network", self._network, "Apply deploy/oci here, or set providers.oci.networks."),
            ("image", self._image, f"{_POLICY}; check providers.oci.image and gpu_image."),
            ("prices", self._prices, "Let this host reach apexapps.oracle.com, or set `prices`."),
            ("quota", self._quota, f"{_POLICY}; ask for more under Limits, Quotas and Usage."),
        ]
        if settings.event_stream:
            fix = "Apply deploy/oci here, or correct providers.oci.event_stream."
            probes.append(("notices", self._notices, fix))
        for region in settings.regions:
            for name, probe, fix in probes:
                check = run_check(
                    f"oci {region} {name}", partial(probe, region), fix, nullcontext()
                )
                checks.append(check)
                if not check.ok and name in ("compartment", "network"):
                    break  # the rest would only say the same
        return checks

    def _key(self) -> str:
        key = self._account.api.key
        return f"{key.user}, with the key {key.fingerprint}"

    def _compartment(self, region: str) -> str:
        count = sum(not each.is_gone for each in Instances(self._account).everyones(region))
        return f"{self._account.compartment(region)} holds {count} machines"

    def _network(self, region: str) -> str:
        subnet = self._account.subnet(region)
        if subnet.prohibit_public_ip_on_vnic and self._account.network(region).public_ip:
            raise Misconfigured(
                f"{subnet.id} is private, so set providers.oci.networks.{region}.public_ip to false"
            )
        return f"{subnet.cidr_block} serves {', '.join(self._account.usable_domains(region))}"

    def _usual_shapes(self, region: str, domain: str) -> list[Shape]:
        sold = self._shapes.sold(region, domain).values()
        return [s for s in sold if s.series.preemptible and (s.gpus or s.series.by_default)]

    def _image(self, region: str) -> str:
        images, names, without = self._images, set(), []
        domains = self._account.usable_domains(region).values()
        shapes = {s.name: s for domain in domains for s in self._usual_shapes(region, domain)}
        for shape in shapes.values():
            if shape.gpus and not (images.configured(shape) or images.oracles(region, shape)):
                without.append(shape.name)
            else:
                names.add(images.choose(region, shape).display_name)
        detail = ", ".join(sorted(names))
        return f"{detail}; set gpu_image to use {', '.join(without)}" if without else detail

    def _prices(self, region: str) -> str:
        offers = Offers(self._account, self._shapes, self._images).find(region, Needs())
        if not offers:
            raise Misconfigured("no general-purpose shape is sold to this tenancy at a known price")
        return f"{len(offers)} general-purpose pools have a price"

    def _quota(self, region: str) -> str:
        account = self._account
        free: dict[str, float] = {}
        for domain in account.usable_domains(region).values():
            limits = {n for s in self._usual_shapes(region, domain) for n in s.quota_names or ()}
            for limit in sorted(name for name in limits if "memory" not in name):
                path = f"services/compute/limits/{limit}/resourceAvailability"
                with suppress(NotFound):  # not every limit has such a figure
                    found = account.api.get(
                        _Availability,
                        account.api.url("limits", region, path),
                        compartmentId=account.compartment(region),
                        availabilityDomain=domain,
                    )
                    free[limit] = free.get(limit, 0) + (found.available or 0)
        if not free:
            raise Misconfigured("no service limit of a preemptible shape can be read")
        detail = "free: " + ", ".join(f"{name} {count:g}" for name, count in free.items())
        if not any(free.values()):
            raise Misconfigured(detail)
        return detail

    def _notices(self, region: str) -> str:
        """A stream that no rule feeds is only silent, so the rule is looked for too."""
        account, events = self._account, EventStream(self._account)
        stream = events.stream(region)
        list(events.read(stream, 0))
        url = account.api.url("events", region, "rules")
        for rule in account.api.get_all(_Rule, url, compartmentId=account.compartment(region)):
            if rule.is_enabled and PREEMPTION in rule.condition:
                actions = account.api.get(_Rule, f"{url}/{rule.id}").actions or _Actions(actions=[])
                if any(each.is_enabled and each.stream_id == stream.id for each in actions.actions):
                    return f"the rule {rule.display_name} sends preemptions to the stream"
        raise Misconfigured(
            f"no enabled rule in the compartment sends {PREEMPTION} to the stream, so machines "
            "are taken without notice"
        )
