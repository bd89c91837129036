"""Why the driver passed over a GPU, in the words of its kernel messages."""

import re
from typing import NamedTuple

from fleetview_core.catalog.causes import Owner


class InitFailure(NamedTuple):
    pattern: str
    summary: str
    owner: Owner
    fix: str


INIT_FAILURES = (
    InitFailure(
        r"BAR\d+ is \d+M @ 0x\w+ \(PCI:",
        "the driver passed it over, because it was given no valid PCI memory region (BAR)",
        Owner.HOST,
        "Drain the host. Switch on Above 4G Decoding in its BIOS, or raise the virtual machine's 64-bit MMIO size, and "
        "reboot. If it worked before with the same settings, power-cycle the host and reseat the GPU.",
    ),
    InitFailure(
        r"find an IRQ for your NVIDIA card",
        "the driver passed it over, because it has no interrupt",
        Owner.HOST,
        "Drain the host. Take `pci=nomsi` and `noapic` off the kernel command line, check the BIOS, and reboot.",
    ),
    InitFailure(
        r"installed in this system (is not supported|requires use of)",
        "this driver does not support it",
        Owner.HOST,
        "Drain the host and install a driver release and module flavour (open or proprietary) that support the GPU. "
        "If the card is not meant for jobs, list its address in the setting agent.ignore_gpus.",
    ),
    InitFailure(
        # A card that is handed to a virtual machine is not missing.
        r"is already bound to (?!\S*vfio|pci-stub|pciback)\w",
        "another driver holds it",
        Owner.HOST,
        "Drain the host. `lspci -k` names the other driver: blacklist it, rebuild the initramfs, and reboot.",
    ),
    InitFailure(
        r"does not have the necessary power cables",
        "a power cable is missing",
        Owner.HARDWARE,
        "Drain the host, power it off, and check the GPU's power cables.",
    ),
)


def failure_in(line: str) -> InitFailure | None:
    return next((one for one in INIT_FAILURES if re.search(one.pattern, line)), None)
