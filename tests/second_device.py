"""Registers PyTorch's private-use device as `toy`, with a generator of its own.

Its memory is the host's, and each op runs the CPU's kernel on that. Registering lasts for the
process, so only a test's own subprocess imports this.
"""

import contextlib
import ctypes
import types

import torch
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

DLPACK_EXTENSION_DEVICE = 12
CPU_KEY = torch.DispatchKeySet(torch.DispatchKey.CPU)
state = types.SimpleNamespace(generator=torch.Generator().get_state())


def seed(number):
    state.generator = torch.Generator().manual_seed(number + 1).get_state()


module = types.SimpleNamespace(
    _initialized=True,
    device=lambda index: contextlib.nullcontext(),
    is_available=lambda: True,
    is_initialized=lambda: True,
    current_device=lambda: 0,
    device_count=lambda: 1,
    _is_in_bad_fork=lambda: False,
    manual_seed_all=seed,
    get_rng_state=lambda device=None: state.generator.clone(),
    set_rng_state=lambda value, device=None: setattr(state, "generator", value.clone()),
    get_amp_supported_dtype=lambda: [torch.bfloat16],
)
_setup_privateuseone_for_python_backend(rename="toy", backend_module=module)


def to_toy(host):
    capsule = torch._C._to_dlpack(host)
    pointer_of = ctypes.pythonapi.PyCapsule_GetPointer
    pointer_of.restype, pointer_of.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    # The device's type follows the data pointer.
    ctypes.c_int32.from_address(
        pointer_of(capsule, b"dltensor") + 8
    ).value = DLPACK_EXTENSION_DEVICE
    return torch._C._from_dlpack(capsule)


def to_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.device.type != "toy":
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    span = 1 + sum(
        (size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True)
    )
    memory = (ctypes.c_char * (span * value.element_size())).from_address(value.data_ptr())
    return torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride())


def run_on_host(op, *args, **kwargs):
    if op.is_view or op is torch.ops.aten._unsafe_view.default:
        return op.redispatch(CPU_KEY, *args, **kwargs)
    if op is torch.ops.aten._copy_from.default:
        to_host(args[1]).copy_(to_host(args[0]))
        return args[1]
    hosts_own = torch.get_rng_state()
    torch.set_rng_state(state.generator)
    results = op(*tree_map(to_host, args), **tree_map(to_host, kwargs))
    state.generator = torch.get_rng_state()
    torch.set_rng_state(hosts_own)
    if op._schema.is_mutable:
        return args[0]
    return tree_map_only(torch.Tensor, to_toy, results)


def register_everywhere():
    """Ops with a composite kernel too, since those that write to `out` would need resizing."""
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        has = lambda key, name=name: torch._C._dispatch_has_kernel_for_dispatch_key(name, key)  # noqa: E731
        if name.startswith("aten::") and (has("CPU") or name == "aten::_copy_from"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(
                op, lambda *args, op=op, **kwargs: run_on_host(op, *args, **kwargs), "PrivateUse1"
            )
    return library


library = register_everywhere()
