"""Compile every kernel for an H100, which needs no GPU. The interpreter accepts code that the compiler does not."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sppcls.ops.kernels import crop, max_pool, pyramid

POINTER_ARGUMENTS = {
    "*bf16": "feature_maps out grad_out grad_input source grad_source",
    "*fp32": "ys xs colors",
    "*i64": "indices sorted_rois bounds layout",
    "*i32": "bins",
    "*u8": "pixels",
}
ARGUMENT_TYPES = {name: pointer_type for pointer_type, names in POINTER_ARGUMENTS.items() for name in names.split()}
MAX_POOL_CONSTANTS = {"K": 3, "S": 2, "P": 1, "PIXELS": max_pool.PIXEL_BLOCK, "CHANNELS": max_pool.CHANNEL_BLOCK}
BLOCK = pyramid.CHANNEL_BLOCK

for kernel, constants in [
    *((pyramid.forward_kernel, {"MAX": flag, "SAVE_ARGMAX": flag, "BLOCK": BLOCK}) for flag in (True, False)),
    # Triton turns an integer argument of 1 into a constant.
    (pyramid.backward_kernel, {"MAX": True, "BLOCK": BLOCK}),
    (pyramid.backward_kernel, {"MAX": False, "BLOCK": BLOCK, "C": 1}),
    (max_pool.forward_kernel, MAX_POOL_CONSTANTS),
    (max_pool.backward_kernel, MAX_POOL_CONSTANTS),
    (crop.sample_kernel, {"BLOCK": crop.BLOCK}),
]:
    types = ARGUMENT_TYPES | {"argmax": "*i8" if constants is MAX_POOL_CONSTANTS else "*i32"}
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    compiled = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32))
    print(next(line for line in compiled.asm["ptx"].splitlines() if line.startswith(".target")))
