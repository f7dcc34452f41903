"""The XLA device that compiles for an instruction set, not for the features of this machine's CPU.

XLA compiles for the CPU in its device's topology. When it loads an executable whose features the host lacks,
it only logs an error, so exports check the instruction set themselves.
"""

import functools
import re

import jax
from jaxlib import _jax

from mnnjax.lowering.kernels.target import Target, find_host_targets
from mnnjax.runtime.device import cpu

# What every CPU with a kernel target has, besides the target's own features.
_BASELINE_FEATURES = {
    "x86_64": "64bit avx cmov crc32 cx16 cx8 fxsr mmx popcnt sahf sse sse2 sse3 sse4.1 sse4.2 ssse3 xsave",
    "aarch64": "fp-armv8 neon",
}
# The last fields of a serialized topology, those of TargetMachineOptionsProto.
_MACHINE = re.compile(rb"(?s)\n.([\w.]+(?:-[\w.]+)+)\x12.([\w.-]+)(?:\x1a.{1,2}?([+-][\w.,+-]*))?\Z")


def encode_field(number: int, content: bytes) -> bytes:
    """Return a length-delimited protobuf field. Joining two messages merges them."""

    def encode_varint(value: int) -> bytes:
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)

    return encode_varint(number << 3 | 2) + encode_varint(len(content)) + content


@functools.cache
def create_compile_only_device(target: Target) -> jax.Device:
    """For this machine's own x86 target, the code is tuned as usual, so it rounds as the model does."""
    host = _jax.get_topology_for_devices([cpu(1)]).serialize()
    match = _MACHINE.search(host)
    assert match is not None
    triple, host_cpu, host_features = (group.decode() for group in match.groups(b""))
    enabled = {*_BASELINE_FEATURES[target.architecture].split(), *target.required_features}
    features = [f"+{name}" for name in sorted(enabled)]
    is_tuned_for_host = target.architecture == "x86_64" and target == find_host_targets()[0]
    if is_tuned_for_host:
        features += [f"-{each[1:]}" for each in host_features.split(",") if each[1:] not in enabled]
    fields = triple, host_cpu if is_tuned_for_host else target.cpu, ",".join(features)
    machine = b"".join(encode_field(number, text.encode()) for number, text in enumerate(fields, 1))
    # The value of platform_specific_topology: a CpuTopologyProto with one device and that machine.
    topology = encode_field(9, encode_field(2, encode_field(1, b"") + encode_field(5, machine)))
    return _jax.DeviceTopology.deserialize(host + topology)._make_compile_only_devices()[0]
