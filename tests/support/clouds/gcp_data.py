"""What the loopback Google Cloud sells, and its failures, in the shapes that the real one uses."""

PROJECT = "training"
WORKER = f"worker@{PROJECT}.iam.gserviceaccount.com"
ZONES = {"us-central1": ["us-central1-a", "us-central1-b"], "europe-west4": ["europe-west4-a"]}
LINK = f"https://www.googleapis.com/compute/v1/projects/{PROJECT}"


def _type(name, cpus, memory_gb, gpu=None, count=0, ssds=0, **more):
    kind = {"name": name, "guestCpus": cpus, "memoryMb": int(memory_gb * 1024), **more}
    if gpu:
        kind["accelerators"] = [{"guestAcceleratorType": gpu, "guestAcceleratorCount": count}]
    if ssds:
        kind["bundledLocalSsds"] = {"partitionCount": ssds}
    return kind


_EVERYWHERE = [
    _type("e2-micro", 2, 1, isSharedCpu=True),
    _type("e2-highcpu-2", 2, 2),
    _type("e2-standard-2", 2, 8),
    _type("e2-standard-4", 4, 16),
    _type("e2-standard-16", 16, 64),
    _type("n2d-standard-2", 2, 8),
    _type("c4-standard-8", 8, 30),
    _type("n1-standard-1", 1, 3.75),
    _type("n1-standard-8", 8, 30),
    _type("n1-standard-32", 32, 120),
    _type("g2-standard-4", 4, 16, "nvidia-l4", 1),
    _type("a2-highgpu-1g", 12, 85, "nvidia-tesla-a100", 1),
    _type("a2-highgpu-8g", 96, 680, "nvidia-tesla-a100", 8),
]
_FIRST_ZONE_ONLY = [
    _type("a2-ultragpu-8g", 96, 1360, "nvidia-a100-80gb", 8, ssds=8),
    _type("a3-highgpu-8g", 208, 1872, "nvidia-h100-80gb", 8, ssds=16),
    _type("a3-megagpu-8g", 208, 1872, "nvidia-h100-mega-80gb", 8, ssds=16),
    _type("a3-highgpu-1g", 26, 234, "nvidia-h100-80gb", 1, ssds=2),
    _type("a3-ultragpu-8g", 224, 2952, "nvidia-h200-141gb", 8, ssds=32),
    _type("a4-highgpu-8g", 224, 3968, "nvidia-b200", 8, ssds=32),
    _type("g4-standard-6", 6, 22, "nvidia-rtx-pro-6000", 1),
    _type("g4-standard-12", 12, 45, "nvidia-rtx-pro-6000", 1),
    _type("g4-standard-24", 24, 90, "nvidia-rtx-pro-6000", 1),
    _type("g4-standard-48", 48, 180, "nvidia-rtx-pro-6000", 1),
]
OPTIONAL_SSDS = {"g2-standard-4": {1}, "a2-highgpu-1g": {1, 2, 4, 8}, "a2-highgpu-8g": {8}}
SPOT_ONLY = {"a3-highgpu-1g", "a3-ultragpu-8g", "a4-highgpu-8g"}


def machine_types(zone):
    return _EVERYWHERE + (_FIRST_ZONE_ONLY if zone == "us-central1-a" else [])


def accelerator_types(zone):
    names = ["nvidia-tesla-t4"] + (["nvidia-tesla-v100"] if zone == "us-central1-a" else [])
    return [{"name": name} for name in names]


def _sku(description, usage_type, *dollars):
    tiers = [{"unitPrice": {"units": str(int(d)), "nanos": round(d % 1 * 1e9)}} for d in dollars]
    return {
        "description": description,
        "category": {"usageType": usage_type},
        "serviceRegions": list(ZONES),
        "pricingInfo": [{"pricingExpression": {"tieredRates": tiers}}],
    }


def skus():
    """Made-up rates under real descriptions. Spot costs 0.4 of on-demand, and flex 0.5."""
    rows = []
    for series in [
        "E2",
        "N2D AMD",
        "C4",
        "N1 Predefined",
        "G2",
        "A2",
        "A3",
        "A3Plus",
        "A3Ultra",
        "G4",
    ]:
        for part, dollars in [("Core", 0.03), ("Ram", 0.004)]:
            name = f"{series} Instance {part} running in Americas"
            rows += [_sku(name, "OnDemand", dollars)]
            rows += [_sku(f"Spot Preemptible {name}", "Preemptible", dollars * 0.4)]
    gpus = {"Tesla T4": 0.35, "Tesla V100": 2.5, "L4": 0.5, "Tesla A100": 3, "Tesla A100 80GB": 4}
    for gpu, dollars in {**gpus, "H100 80GB": 10, "H100 80GB Mega": 11}.items():
        spot = f"Nvidia {gpu} GPU attached to Spot Preemptible VMs running in Americas"
        rows += [_sku(f"Nvidia {gpu} GPU running in Americas", "OnDemand", dollars)]
        rows += [_sku(spot, "Preemptible", dollars * 0.4)]
    for gpu, dollars in {"H200 141GB GPU": 12, "RTX 6000 96GB": 2}.items():
        spot = f"{gpu} attached to Spot Preemptible VMs running in Americas"
        rows += [_sku(f"{gpu} running in Americas", "OnDemand", dollars)]
        rows += [_sku(spot, "Preemptible", dollars * 0.4)]
    for series, gpu in {"A2": "Tesla A100", "A3": "H100 80GB"}.items():
        flex = "DWS Defined Duration"
        rows += [
            _sku(f"{flex} {series} Core running in Americas", "OnDemand", 0.015),
            _sku(f"{flex} {series} Ram running in Americas", "OnDemand", 0.002),
            _sku(
                f"Nvidia {gpu} GPU attached to {flex} VMs running in Americas",
                "OnDemand",
                {"A2": 1.5, "A3": 5}[series],
            ),
        ]
    return [
        *rows,
        _sku("A4 Nvidia B200 (1 gpu slice) running in Americas", "OnDemand", 16),
        _sku("Spot Preemptible A4 Nvidia B200 (1 gpu slice) running in Americas", "OnDemand", 6.4),
        _sku("SSD backed Local Storage", "OnDemand", 0.073),
        _sku("SSD backed Local Storage attached to Spot Preemptible VMs", "Preemptible", 0.0292),
        # Rows that resemble those above and must not displace them.
        _sku("E2 Custom Instance Core running in Americas", "OnDemand", 99),
        _sku("N2D AMD Sole Tenancy Instance Ram running in Americas", "OnDemand", 99),
        _sku("Reserved Nvidia H100 80GB GPU running in Americas", "OnDemand", 99),
        _sku("Nvidia H100 80GB GPU attached to DWS Calendar Mode VMs in Iowa", "OnDemand", 99),
        _sku("DWS Defined Duration A3 Core in Calendar Mode", "OnDemand", 99),
        _sku("Nvidia L4 GPU running in Americas", "Commit1Yr", 99),
        _sku("Licensing Fee for Ubuntu", "OnDemand"),
    ]


def quota_infos():
    """The Cloud Quotas API's rows. A limit of 0 has no `value`."""

    def limit(value, **dimensions):
        locations = [dimensions["region"]] if "region" in dimensions else list(ZONES)
        details = {"value": str(value)} if value else {}
        return {"dimensions": dimensions, "details": details, "applicableLocations": locations}

    quotas = {
        "CPUS-per-project-region": [limit(24)],
        "NVIDIA-L4-VWS-GPUS-per-project-region": [limit(1)],
        "GPUS-PER-GPU-FAMILY-per-project-region": [
            limit(16, gpu_family="NVIDIA_H100", region="us-central1"),
            limit(0, gpu_family="NVIDIA_H100"),
            limit(0, gpu_family="NVIDIA_H200"),
            limit(0),
        ],
        "PREEMPTIBLE-NVIDIA-B200-GPUS-per-project-region": [limit(8, region="us-central1")],
    }
    return [{"quotaId": name, "dimensionsInfos": limits} for name, limits in quotas.items()]


class Refusal(Exception):
    """A failure. It is sent as the reply, or, if `in_operation`, inside an operation."""

    def __init__(self, status, code, message, in_operation=False):
        self.status, self.code, self.message = status, code, message
        self.in_operation = in_operation

    def as_reply(self):
        entry = {"domain": "global", "reason": self.code, "message": self.message}
        return {"error": {"code": self.status, "message": self.message, "errors": [entry]}}

    def as_operation(self):
        fields = {"error": {"errors": [{"code": self.code, "message": self.message}]}}
        return fields | ({"httpErrorStatusCode": self.status} if self.status else {})


def not_found(what):
    return Refusal(404, "notFound", f"The resource 'projects/{PROJECT}/{what}' was not found")


def no_capacity():
    message = "The zone does not have enough resources available to fulfill the request."
    return Refusal(503, "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS", message, in_operation=True)


def no_quota(metric="PREEMPTIBLE_NVIDIA_A100_GPUS", where="in region us-central1"):
    message = f"Quota '{metric}' exceeded.  Limit: 0.0 {where}."
    return Refusal(403, "QUOTA_EXCEEDED", message, in_operation=True)


def throttled():
    message = "Quota exceeded for quota metric 'Queries' and limit 'Queries per minute per region'"
    return Refusal(403, "rateLimitExceeded", message)


def forbidden(permission):
    return Refusal(403, "forbidden", f"Required '{permission}' permission for 'projects/{PROJECT}'")


def unavailable():
    return Refusal(503, "backendError", "The service is currently unavailable.")


def invalid(field, why):
    return Refusal(400, "invalid", f"Invalid value for field 'resource.{field}': {why}")
