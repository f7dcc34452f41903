"""The instruction sets that kernels are generated for."""

import functools
import os
import platform
from dataclasses import dataclass, replace

import llvmlite.binding as llvm
import numpy as np

from mnnjax.frontend.options import Options
from mnnjax.lowering.kernels.codegen.dot_product import DotProduct


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str  # as in an LLVM triple
    cpu: str  # LLVM's generic model of the instruction set, so that the code suits every CPU that has it
    required_features: tuple[str, ...]
    lanes: int  # float32 elements per vector register
    register_count: int
    dot_products: tuple[DotProduct, ...] = ()  # those that are faster than float32, fastest first
    bfloat16_product: DotProduct | None = None  # if it is faster than float32

    def add_dot_product(self, feature: str, name: str, input_dtype: type, intrinsic: str) -> Target:
        """Return the target of the CPUs that also have `feature`."""
        return replace(
            self,
            name=f"{self.name}+{feature}",
            required_features=(*self.required_features, feature),
            dot_products=(DotProduct(name, np.dtype(input_dtype), intrinsic), *self.dot_products),
        )


_X86_64_V3 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_X86_64_V4 = (*_X86_64_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_X86_DOT_PRODUCTS = (DotProduct("vpmaddwd", np.dtype(np.int16)),)

AVX512 = Target(
    "avx512", "x86_64", "x86-64-v4", _X86_64_V4, lanes=16, register_count=32, dot_products=_X86_DOT_PRODUCTS
)
AVX2 = Target(
    "avx2", "x86_64", "x86-64-v3", _X86_64_V3, lanes=8, register_count=16, dot_products=_X86_DOT_PRODUCTS
)
NEON = Target("neon", "aarch64", "generic", (), lanes=4, register_count=32)
AVX512_VNNI = AVX512.add_dot_product("avx512vnni", "vpdpbusd", np.uint8, "llvm.x86.avx512.vpdpbusd.512")
AVX2_VNNI = AVX2.add_dot_product("avxvnni", "vpdpbusd", np.uint8, "llvm.x86.avx512.vpdpbusd.256")
NEON_DOT = NEON.add_dot_product("dotprod", "sdot", np.int8, "llvm.aarch64.neon.sdot.v4i32.v16i8")
# Only AMD's CPUs have sse4a. Intel's vdpbf16ps has no more products per cycle than its float32 multiply-add.
AVX512_BFLOAT16 = replace(
    AVX512_VNNI,
    name="avx512+avx512bf16",
    required_features=(*AVX512_VNNI.required_features, "avx512bf16", "sse4a"),
    bfloat16_product=DotProduct(
        "vdpbf16ps", np.dtype(np.int16), "llvm.x86.avx512bf16.dpbf16ps.512", is_bfloat16=True
    ),
)
# Fastest in float32 first, and among equals the one that more CPUs have.
TARGETS = {
    target.name: target for target in (AVX512_VNNI, AVX512_BFLOAT16, AVX512, AVX2_VNNI, AVX2, NEON_DOT, NEON)
}


def select_target(options: Options) -> Target | None:
    """Return the target named `options.cpu`, or by default this machine's fastest for `options.precision`."""
    if options.cpu:
        return TARGETS[options.cpu]
    targets = find_host_targets()
    preferred = [each for each in targets if each.bfloat16_product and options.precision == "bfloat16"]
    return next(iter([*preferred, *targets]), None)


@functools.cache
def find_host_targets() -> tuple[Target, ...]:
    """Return the targets that this process can run, fastest first.

    There are none without POSIX threads, or where the system forbids executable memory.
    """
    if os.name != "posix":
        return ()
    try:
        llvm.check_jit_execution()
    except OSError:
        return ()
    architecture = platform.machine().replace("arm64", "aarch64")
    features = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    extensions = np.show_config("dicts").get("SIMD Extensions", {})
    if "ASIMDDP" in (*extensions.get("baseline", ()), *extensions.get("found", ())):
        features.add("dotprod")  # which LLVM doesn't detect
    return tuple(
        target
        for target in TARGETS.values()
        if target.architecture == architecture and features.issuperset(target.required_features)
    )
