"""The profile of a device, which serves both the planner and the report. It is fixed, and never read off a clock."""

import dataclasses
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Device:
    """The performance profile of a kind of device. Sizes are in bytes, and rates are what a step gets per second."""

    name: str
    type: str
    memory: int | None
    flops: float
    half_flops: float
    memory_bandwidth: float
    network_bandwidth: float
    host_bandwidth: float  # Of copies to and from the host's memory, which share the link.
    disk_bandwidth: float
    random_rate: float  # The random numbers that it generates in a second.
    launches: float  # The kernels that the host can start in a second.
    latency: float  # The seconds that the smallest kernel takes on the device.
    workspace: int  # The bytes that the matmul library keeps, once both passes have used it.
    host_memory_bandwidth: float  # Of an optimizer's step on the host's own cores.
    smallest_tile: int  # In bytes. With smaller ones, starting kernels would take longer than running them.
    # Ranks must agree on these three, so they depend on the type alone.
    bucket: int  # The most bytes of small tensors that share a collective.
    window: int  # The bytes of gathers, and of reductions, to keep in flight.
    copy_window: int  # The same for copies to and from a tier.
    host_memory: int | None = None  # What a dry run may assume for each rank.
    float8_flops: float = 0  # It is assumed, not measured. 0 if the device cannot multiply float8.

    def rounded(self, size: int) -> int:
        """A number of bytes, rounded up as the device's allocator does."""
        return size if self.type == "cpu" else -(-size // 512) * 512


_ONE_CORE = Device(
    "cpu",
    "cpu",
    memory=None,
    flops=4e10,
    half_flops=4e10,
    memory_bandwidth=1e10,
    network_bandwidth=1e9,
    host_bandwidth=1e10,
    disk_bandwidth=2e9,
    random_rate=1e8,
    launches=1e5,
    latency=0,
    workspace=0,
    host_memory_bandwidth=1e10,
    smallest_tile=2**18,
    bucket=2**19,
    window=2**22,
    copy_window=2**23,
    float8_flops=8e10,  # A CPU only emulates float8, and chooses the matmuls as if it had twice the rate.
)
_H100 = Device(
    "h100",
    "cuda",
    memory=79 * 2**30,
    flops=5.1e13,
    half_flops=7.35e14,
    memory_bandwidth=3e12,
    network_bandwidth=0.7 * 450e9,
    host_bandwidth=5e10,
    disk_bandwidth=3e9,
    random_rate=2e11,
    launches=4.9e4,
    latency=2.5e-6,
    workspace=2 * 33 * 2**20,
    host_memory_bandwidth=1e11,
    smallest_tile=2**22,
    bucket=2**24,
    window=2**28,
    copy_window=2**29,
    float8_flops=1.3e15,  # The maker's factor of two, less a tenth.
)


def _scaled(
    name: str, gibibytes: float, tflops: float, half_tflops: float, memory_gbs: int, network_gbs: int, has_float8: bool
) -> Device:
    """A GPU that reaches the same shares of its maker's dense peak rates as an H100 does, on PCIe 4."""
    return dataclasses.replace(
        _H100,
        name=name,
        memory=int(gibibytes * 2**30),
        flops=_H100.flops * tflops / 67,
        half_flops=_H100.half_flops * half_tflops / 989,
        memory_bandwidth=_H100.memory_bandwidth * memory_gbs / 3350,
        network_bandwidth=_H100.network_bandwidth * network_gbs / 450,
        host_bandwidth=_H100.host_bandwidth / 2,
        workspace=2 * 10 * 2**20,
        float8_flops=has_float8 * _H100.float8_flops * half_tflops / 989,
    )


# The memory is what each card reports to CUDA, which is less than its name says.
# The network is one direction of NVLink, or else of PCIe. Between machines it is slower.
NAMED = {
    each.name: each
    for each in (
        _ONE_CORE,
        dataclasses.replace(_H100, name="cuda", memory=None),
        _scaled("a100-40gb", 39.5, 19.5, 312, 1555, 300, False),
        _scaled("a100-80gb", 79.15, 19.5, 312, 2039, 300, False),
        _H100,
        dataclasses.replace(_H100, name="h200", memory=140 * 2**30, memory_bandwidth=4.3e12),
        _scaled("l40s", 44.4, 91.6, 362, 864, 32, True),
        _scaled("rtx4090", 23.65, 82.6, 165, 1008, 32, True),
    )
}


def profile_of(device: torch.device) -> Device:
    """The profile for a real device, by its name and memory. A GPU without a profile gets an H100's rates."""
    if device.type != "cuda":
        return NAMED["cpu" if device.type == "cpu" else "cuda"]
    properties = torch.cuda.get_device_properties(device)
    model = properties.name.lower().replace(" ", "")
    known = [each for each in NAMED.values() if each.memory and each.name.partition("-")[0] in model]
    return min(known, key=lambda each: abs((each.memory or 0) - properties.total_memory), default=NAMED["cuda"])
