"""Resolves what a node needs to priced pools."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from google.cloud import compute_v1
from msgspec.structs import replace

from providers.base import Accelerator, Billing, Needs, Offer, Pool, ProviderError
from providers.gcp import disks, flex
from providers.gcp.api import ONCE, Api
from providers.gcp.catalogue import Catalogue, Parts, Rates
from providers.gcp.disks import LOCAL_SSD_GB, NOTICE_S, Disks
from providers.gcp.errors import translated
from providers.gcp.settings import GPU_IMAGE, Settings
from providers.gcp.shapes import GPUS, Shape, accelerator
from providers.memo import Memo

BILLING = Billing(minimum_s=60, waived_s=60, egress_per_gb=0.12, region_egress_per_gb=0.02)

_GENERAL_SERIES = {"e2", "n2", "n2d", "t2d"}
_TYPES_A_FAMILY = 2
_ADVISED_POOLS = 12  # advice takes a call for each pool
_GB_AT_A_CORES_PRICE = 7.5


class _Candidate(NamedTuple):
    shape: Shape
    parts: Parts

    @property
    def accelerator(self) -> Accelerator | None:
        return accelerator(self.parts.gpu, self.parts.gpu_count) if self.parts.gpu else None

    @property
    def size(self) -> float:
        return self.parts.cpus + self.parts.memory_gb / _GB_AT_A_CORES_PRICE


class Offers:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        self._types: Memo[dict[str, compute_v1.MachineType]] = Memo(3600, lambda _: translated())
        self._overrides = settings.prices
        self._has_default_image = settings.image == GPU_IMAGE
        self.catalogue = Catalogue(api)

    def find(self, region: str, needs: Needs) -> list[Offer]:
        with translated():
            found = [
                (Pool("gcp", region, zone, candidate.shape.instance_type), candidate)
                for zone in self._api.zones(region)
                for candidate in self._choose(list(self._candidates(zone, needs)), needs)
            ]
        if not found:
            return []
        try:
            rates, price_error = self.catalogue.rates(), None
        except ProviderError as error:
            if not any(pool.instance_type in self._overrides for pool, _ in found):
                raise
            rates, price_error = Rates(time.time(), {}), str(error)
        offers = [self._offer(*each, needs, rates, price_error) for each in found]
        return self._advised(
            [o for o in offers if {o.spot_price, o.flex_price, o.on_demand_price} != {None}]
        )

    def machine_type(self, pool: Pool) -> compute_v1.MachineType:
        """Empty for one that the zone does not list, which is Google's to refuse."""
        name = Shape.parse(pool.instance_type).machine_type
        return self._machine_types(pool.zone).get(name, compute_v1.MachineType())

    def disks(self, pool: Pool, disk_gb: int | None, reserved: bool) -> Disks:
        """A reserved machine gets no local SSD but those of its reservation."""
        shape, size_gb = Shape.parse(pool.instance_type), disk_gb or self._settings.disk_gb
        may_attach = self._settings.local_ssd and not reserved
        return disks.choose(shape, self.machine_type(pool), size_gb, may_attach)

    def _machine_types(self, zone: str) -> dict[str, compute_v1.MachineType]:
        def look_up() -> dict[str, compute_v1.MachineType]:
            kinds = self._api.client(compute_v1.MachineTypesClient)
            return {k.name: k for k in kinds.list(project=self._api.project, zone=zone, **ONCE)}

        return self._types.get(zone, None, look_up).value

    def _candidates(self, zone: str, needs: Needs) -> Iterator[_Candidate]:
        attachable = self._attachable(zone, needs)
        for kind in self._machine_types(zone).values():
            # A shared core is not billed as the cores that the type lists.
            if kind.deprecated.state or (kind.is_shared_cpu and kind.name not in self._overrides):
                continue
            shape = Shape(kind.name)
            local_ssd_gb = kind.bundled_local_ssds.partition_count * LOCAL_SSD_GB
            parts = Parts(shape.series, kind.guest_cpus, kind.memory_mb / 1024, "", 0, local_ssd_gb)
            for card in kind.accelerators[:1]:
                # Under a name of its own, a slice is neither taken nor priced for a whole GPU.
                name = card.guest_accelerator_type + ("-slice" if shape.has_gpu_slice else "")
                parts = parts._replace(gpu=name, gpu_count=card.guest_accelerator_count)
            yield _Candidate(shape, parts)
            for gpu in attachable if shape.series == "n1" else ():
                for count, (cpus, memory_gb) in (GPUS[gpu].n1_limits or {}).items():
                    if parts.cpus <= cpus and parts.memory_gb <= memory_gb:
                        with_gpus = parts._replace(gpu=gpu, gpu_count=count)
                        yield _Candidate(Shape(kind.name, gpu, count), with_gpus)

    def _attachable(self, zone: str, needs: Needs) -> list[str]:
        names = {wanted.name.upper() for wanted in needs.accelerators}
        wanted = {kind for kind, gpu in GPUS.items() if gpu.n1_limits and gpu.name in names}
        wanted |= {Shape.parse(name).attached_gpu for name in needs.instance_types} - {""}
        if not wanted:
            return []
        kinds = self._api.client(compute_v1.AcceleratorTypesClient)
        sold = kinds.list(project=self._api.project, zone=zone, **ONCE)
        return [kind.name for kind in sold if kind.name in wanted and not kind.deprecated.state]

    def _choose(self, candidates: list[_Candidate], needs: Needs) -> list[_Candidate]:
        """The types that were named, or else the smallest of each family and any priced by hand."""
        fitting = sorted((c for c in candidates if _fits(c, needs)), key=lambda c: c.size)
        if needs.instance_types:
            return fitting
        families = defaultdict(list)
        for candidate in fitting:
            if _is_sensible(candidate, needs):
                families[candidate.shape.series, candidate.accelerator].append(candidate)
        smallest = [c for family in families.values() for c in family[:_TYPES_A_FAMILY]]
        return [c for c in fitting if c in smallest or c.shape.instance_type in self._overrides]

    def _offer(
        self, pool: Pool, candidate: _Candidate, needs: Needs, rates: Rates, price_error: str | None
    ) -> Offer:
        parts = candidate.parts
        spot = rates.price(pool.region, "spot", parts)
        on_demand = rates.price(pool.region, "on-demand", parts)
        flex_price = rates.price(pool.region, "flex", parts)
        if override := self._overrides.get(pool.instance_type):
            spot, on_demand = override.over(spot, on_demand)
            flex_price = flex_price if override.flex is None else override.flex
        sells_flex = candidate.shape.sold_as_flex and not needs.reservation
        if needs.reservation:  # which may be of a type that is sold in no other way
            if on_demand is None and not price_error:
                on_demand = 0
        elif not candidate.shape.sold_on_demand:
            on_demand = None
        return Offer(
            pool=pool,
            spot_price=spot,
            on_demand_price=on_demand,
            flex_price=flex_price if sells_flex else None,
            longest_run_s=self._settings.flex_max_run.total_seconds() if sells_flex else 0,
            queue_patience_s=flex.PATIENCE_S if sells_flex else 0,
            priced_at=rates.read_at,
            notice_s=NOTICE_S,
            accelerator=candidate.accelerator,
            cpus=parts.cpus,
            memory_gb=parts.memory_gb,
            quota_family=parts.gpu or parts.series,
            billing=BILLING,
            needs_image=self._has_default_image and candidate.shape.needs_image,
            price_error=price_error,
            disk_price=self.disks(pool, needs.disk_gb, bool(needs.reservation)).price,
        )

    def _advised(self, offers: list[Offer]) -> list[Offer]:
        on_spot = sorted((o for o in offers if o.spot_price), key=lambda o: o.spot_price or 0)
        scores = {}
        # Advice is a preview that a project may lack, and nothing depends on it.
        with suppress(ProviderError), translated():
            for offer in on_spot[:_ADVISED_POOLS]:
                scores[offer.pool] = self._obtainability(offer.pool)
        return [replace(offer, obtainability=scores.get(offer.pool)) for offer in offers]

    def _obtainability(self, pool: Pool) -> float | None:
        shape = Shape.parse(pool.instance_type)
        gpus = {"accelerator_type": shape.attached_gpu, "accelerator_count": shape.attached_count}
        selection = {
            "machine_types": [shape.machine_type],
            "guest_accelerators": [gpus] if shape.attached_gpu else [],
        }
        question = compute_v1.CapacityAdviceRequest(
            size=1,
            instance_properties={"scheduling": {"provisioning_model": "SPOT"}},
            instance_flexibility_policy={"instance_selections": {"only": selection}},
            distribution_policy={
                "target_shape": "ANY_SINGLE_ZONE",
                "zones": [{"zone": f"zones/{pool.zone}"}],
            },
        )
        advice = self._api.client(compute_v1.AdviceClient).capacity(
            project=self._api.project,
            region=pool.region,
            capacity_advice_request_resource=question,
            **ONCE,
        )
        return max((entry.scores.obtainability for entry in advice.recommendations), default=None)


def _fits(candidate: _Candidate, needs: Needs) -> bool:
    shape, parts, gpus = candidate.shape, candidate.parts, candidate.accelerator
    if parts.cpus < needs.cpus or parts.memory_gb < needs.memory_gb:
        return False
    if not needs.accelerators:
        return shape.instance_type in needs.instance_types if needs.instance_types else not gpus
    named = {shape.instance_type, shape.machine_type} & set(needs.instance_types)
    return needs.accepts(gpus) and (bool(named) or not needs.instance_types)


def _is_sensible(candidate: _Candidate, needs: Needs) -> bool:
    """Where the job names no size, leave out machines too small to feed a GPU or run pip."""
    parts = candidate.parts
    least_cpus = needs.cpus or max(2, 4 * candidate.shape.attached_count)
    least_memory_gb = needs.memory_gb or 3 * parts.cpus
    roomy = parts.cpus >= least_cpus and parts.memory_gb >= least_memory_gb
    return roomy and bool(parts.gpu or parts.series in _GENERAL_SERIES)
