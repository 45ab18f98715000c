"""Where a deployment's machines go: its compartment, availability domains and subnets."""

import hashlib

from providers.base import DEPLOYMENT_TAG, Misconfigured, Pool, Unsupported
from providers.memo import Memo
from providers.oci.api import Api, Model, memo
from providers.oci.settings import Network, Settings


class _Compartment(Model):
    id: str


class _Domain(Model):
    name: str


class Subnet(Model):
    id: str
    cidr_block: str
    lifecycle_state: str
    availability_domain: str | None = None  # None for one that serves the whole region
    prohibit_public_ip_on_vnic: bool | None = None
    freeform_tags: dict[str, str] | None = None


def zone_name(region: str, domain: str) -> str:
    """`Uocm:PHX-AD-2` is us-phoenix-1-ad-2. The prefix is the tenancy's own."""
    return f"{region}-ad-{domain.rpartition('-')[2]}"


class Account:
    def __init__(self, settings: Settings, deployment: str) -> None:
        self.settings = settings
        self.deployment = deployment
        self.api = Api(settings)
        # A boot volume is named after its machine, and may not get the machine's tags.
        self.prefix = f"spot-{hashlib.sha256(deployment.encode()).hexdigest()[:8]}-"
        self._compartment: Memo[str] = memo(3600)
        self._domains: Memo[dict[str, str]] = memo(3600)
        self._subnets: Memo[Subnet] = memo(300)

    def compute(self, region: str, path: str) -> str:
        return self.api.url("compute", region, path)

    def compartment(self, region: str) -> str:
        """The same in every region. Each is asked itself, so that none depends on another."""

        def look_up() -> str:
            name = f"spot-supervisor-{self.deployment}"
            found = self.api.get_all(
                _Compartment,
                self.api.url("identity", region, "compartments"),
                compartmentId=self.api.key.tenancy,
                name=name,
                lifecycleState="ACTIVE",
            )
            if not found:
                raise Misconfigured(
                    f"the tenancy has no compartment named {name}; apply deploy/oci, or set "
                    "providers.oci.compartment"
                )
            return found[0].id

        return self.settings.compartment or self._compartment.get(region, None, look_up).value

    def domains(self, region: str) -> dict[str, str]:
        """The availability domains' full names, by zone."""

        def look_up() -> dict[str, str]:
            url = self.api.url("identity", region, "availabilityDomains")
            found = self.api.get_all(_Domain, url, compartmentId=self.compartment(region))
            return {zone_name(region, domain.name): domain.name for domain in found}

        return self._domains.get(region, None, look_up).value

    def usable_domains(self, region: str) -> dict[str, str]:
        only = self.subnet(region).availability_domain
        return {zone: name for zone, name in self.domains(region).items() if only in (None, name)}

    def domain(self, pool: Pool) -> str:
        if name := self.usable_domains(pool.region).get(pool.zone):
            return name
        raise Unsupported(f"the deployment's subnet does not serve {pool.zone}")

    def network(self, region: str) -> Network:
        return self.settings.networks.get(region, Network())

    def subnet(self, region: str) -> Subnet:
        return self._subnets.get(region, None, lambda: self._find_subnet(region)).value

    def _find_subnet(self, region: str) -> Subnet:
        if given := self.network(region).subnet:
            return self.api.get(Subnet, self.compute(region, f"subnets/{given}"))
        url = self.compute(region, "subnets")
        tagged = [
            subnet
            for subnet in self.api.get_all(Subnet, url, compartmentId=self.compartment(region))
            if subnet.lifecycle_state == "AVAILABLE"
            and (subnet.freeform_tags or {}).get(DEPLOYMENT_TAG) == self.deployment
        ]
        if len(tagged) != 1:
            raise Misconfigured(
                f"{len(tagged)} subnets in {region} have the tag {DEPLOYMENT_TAG}="
                f"{self.deployment}; tag exactly one, or set providers.oci.networks.{region}.subnet"
            )
        return tagged[0]
