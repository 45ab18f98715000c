"""What the loopback tenancy is sold: shapes, images and prices, in the API's own formats."""

REGION = "us-ashburn-1"
DOMAINS = ("Uocm:US-ASHBURN-AD-1", "Uocm:US-ASHBURN-AD-2")
COMPARTMENT = "ocid1.compartment.oc1..aaaatraining"
PREEMPTIBLE = ("VM.GPU2.", "VM.GPU3.", "VM.Standard.E4.", "VM.Standard.E5.", "VM.Standard.A1.")


def _fixed(name, ocpus, memory_gb, gpus, limit, **more):
    sizes = {"ocpus": ocpus, "memoryInGBs": memory_gb, "gpus": gpus}
    blank = {"ocpuOptions": None, "memoryOptions": None, "rdmaPorts": 0}
    return {"shape": name, "quotaNames": [f"{limit}-count"], **sizes, **blank, **more}


def _flexible(name, limit, most_ocpus):
    return _fixed(name, 1.0, 16.0, 0, limit) | {
        "quotaNames": [f"{limit}-core-count", f"{limit}-memory-count"],
        "ocpuOptions": {"min": 1.0, "max": most_ocpus + 32.0, "maxPerNumaNode": most_ocpus},
        "memoryOptions": {
            "minInGBs": 1.0,
            "maxInGBs": 1760.0,
            "minPerOcpuInGBs": 1.0,
            "maxPerOcpuInGBs": 64.0,
            "maxPerNumaNodeInGBs": 1024.0,
        },
    }


_EVERYWHERE = [
    _fixed("VM.GPU3.1", 6.0, 90.0, 1, "gpu3"),
    _fixed("VM.GPU3.2", 12.0, 180.0, 2, "gpu3"),
    _fixed("VM.GPU.A10.1", 15.0, 240.0, 1, "gpu-a10"),
    _flexible("VM.Standard.E4.Flex", "standard-e4", 64.0),
    _flexible("VM.Standard.E5.Flex", "standard-e5", 94.0),
    _flexible("VM.Standard.A1.Flex", "standard-a1", 76.0),
]
SHAPES = {
    DOMAINS[0]: [
        *_EVERYWHERE,
        _fixed("VM.GPU2.1", 12.0, 72.0, 1, "gpu2"),
        _fixed("BM.GPU.H100.8", 112.0, 2048.0, 8, "gpu-h100", rdmaPorts=16),
        _fixed("BM.GPU.X900.8", 112.0, 2048.0, 8, "gpu-x900"),
    ],
    DOMAINS[1]: _EVERYWHERE,
}


def image(name, system, version, shapes, compartment=None, size_mb=47694):
    """`shapes` are the prefixes of those that it suits."""
    return {
        "id": f"ocid1.image.oc1.iad.{name.lower()}",
        "displayName": name,
        "compartmentId": compartment,
        "operatingSystem": system,
        "operatingSystemVersion": version,
        "lifecycleState": "AVAILABLE",
        "sizeInMBs": size_mb,
        "shapes": shapes,
    }


def images():
    """Newest first. None is listed for the P100."""
    ubuntu, x86, gpus = "Canonical Ubuntu", ("VM.Standard.E",), ("VM.GPU3", "VM.GPU.", "BM.GPU.")
    return [
        image("team-image", ubuntu, "24.04", x86 + gpus, COMPARTMENT, size_mb=1500 * 1024),
        image("Canonical-Ubuntu-24.04-aarch64-2026.11.20-0", ubuntu, "24.04", ("VM.Standard.A",)),
        image("Canonical-Ubuntu-24.04-2026.11.20-0", ubuntu, "24.04", x86 + gpus),
        image("Oracle-Linux-9.6-2026.11.20-0", "Oracle Linux", "9", x86 + gpus),
        image("Oracle-Linux-9.6-Gen2-GPU-2026.11.20-0", "Oracle Linux", "9", gpus),
        image("Canonical-Ubuntu-24.04-2026.10.20-0", ubuntu, "24.04", x86 + gpus),
    ]


def _product(part, *tiers):
    def prices(rate):
        return [{"model": "PAY_AS_YOU_GO", "value": tier * rate} for tier in tiers]

    currencies = [("JPY", 150), ("USD", 1)]
    local = [{"currencyCode": code, "prices": prices(rate)} for code, rate in currencies]
    return {"partNumber": part, "currencyCodeLocalizations": local}


PRICE_LIST = {
    "items": [
        {"partNumber": "B00000", "displayName": "A product with no public price"},
        _product("B88518", 1.275),
        _product("B89734", 2.95),
        _product("B95909", 2),
        _product("B98415", 10),
        _product("B93113", 0.025),
        _product("B93114", 0.0015),
        _product("B97384", 0.03),
        _product("B97385", 0.002),
        _product("B93297", 0, 0.01),
        _product("B93298", 0, 0.0015),
    ]
}
