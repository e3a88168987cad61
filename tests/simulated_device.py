"""A simulated accelerator, on which device code runs with real values and no GPU.

It is as strict as CUDA where mistakes are made: its tensors do not mix with the host's, autocast
follows CUDA's lists of operators, each read by the host is counted, and allocating past a cap
raises `OutOfMemoryError`. It captures and replays graphs by CUDA's rules, and has a stand-in for
the fused norm's kernels. It has no streams, pinned memory, cuDNN or speed.

Importing this makes it the process's accelerator for good, through private interfaces of torch.
So only the checks in tests/simulated import it, and they get a process of their own.
"""

import contextlib
import gc
import re
import weakref
from pathlib import Path

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

from segtrain.device import Device, FastPathError
from tests import simulated_kernels  # noqa: F401 (It registers itself.)
from tests.simulated_graph import Graph, each

aten = torch.ops.aten
KIND = "simgpu"
HALVES = (torch.float16, torch.bfloat16)
CONVOLVING = {aten.convolution, aten.convolution_backward}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
WAITING = {
    *(aten._local_scalar_dense, aten._unique2, aten.bincount),
    *(aten.equal, aten.masked_select, aten.nonzero),
}


class Card:
    """The device's memory, and the host's operations on it, uploads to it and waits for it."""

    def __init__(self):
        self.cap_bytes = float("inf")
        self.used_bytes = self.peak_bytes = 0
        self.operations = self.uploads = self.uploaded_bytes = self.waits = 0
        self.replays = self.downloads = 0
        self.graph = None  # the one that is being captured
        self.is_hollow = False  # To count work of any size: no convolution or replay is computed.
        self._held = set()
        self._put_off = None

    def wait(self, cause):
        """The host waits for all that is queued, which a capture does not permit."""
        self.waits += 1
        if self.graph:
            self.graph.refusals.append(str(cause))

    def holds(self, storage):
        return storage._cdata in self._held

    def capture(self, work):
        """The graph's memory is its own: the most that the work took stays taken."""
        graph, earlier_peak, counts = Graph(self.holds), self.peak_bytes, self.operations
        self.graph, self.peak_bytes = graph, self.used_bytes
        try:
            result = work()
        finally:
            pool_bytes = self.peak_bytes - self.used_bytes
            self.graph, self.operations = None, counts
            self.peak_bytes = max(self.peak_bytes, earlier_peak)
            graph.undo_capture(spoil_results=not self.is_hollow)
        if graph.refusals:
            raise FastPathError(f"operation not permitted in a capture: {graph.refusals[0]}")
        self.used_bytes += pool_bytes
        weakref.finalize(graph, self._free, None, pool_bytes)

        def replay():
            self.operations += 1
            self.replays += 1
            if not self.is_hollow:
                graph.replay(_compute)
            return result

        return replay

    def failing_at_the_end(self, backward):
        """An error inside a Python device's backward pass aborts the process, so it waits."""

        def run(*args, **kwargs):
            self._put_off = refused = []
            try:
                backward(*args, **kwargs)
            finally:
                self._put_off = None
            if refused:
                self._refuse(refused[0])

        return run

    def _refuse(self, size):
        if self._put_off is None:
            raise torch.OutOfMemoryError(f"{KIND} out of memory. Tried to allocate {size} bytes")
        self._put_off.append(size)

    def hold(self, storage):
        key, size = storage._cdata, storage.nbytes()
        if key in self._held:
            return
        if self.used_bytes + size > self.cap_bytes:
            self._refuse(size)
        self._held.add(key)
        if self.graph:
            self.graph.allocate(storage)
        self.used_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        weakref.finalize(storage, self._free, key, size)

    def _free(self, key, size):
        self._held.discard(key)
        self.used_bytes -= size


card = Card()


class Simulated(Device):
    """What `Cuda` is to a real GPU."""

    can_capture = True
    no_triton_reason = None

    def capture(self, work):
        return card.capture(work)

    def download_later(self, tensor):
        card.operations += 1
        card.downloads += 1
        copy, number = tensor.inner.clone(), card.downloads

        def wait():
            """With a later download behind it, the device still has work while the host waits."""
            if number == card.downloads or card.graph:
                card.wait("a download")
            return copy

        return wait

    def upload(self, tensor):
        if isinstance(tensor, OnCard):
            return tensor
        if card.graph:
            card.graph.refusals.append("an upload")
        card.uploads += 1
        card.uploaded_bytes += tensor.nbytes
        card.operations += 1
        return OnCard(tensor.clone(memory_format=torch.contiguous_format))

    def cap(self, size_bytes):
        card.cap_bytes = size_bytes
        return True

    def used_bytes(self):
        return card.used_bytes

    def reset_peak(self):
        card.peak_bytes = card.used_bytes

    def peak_bytes(self):
        return card.peak_bytes

    def release_memory(self):
        gc.collect()


def simulated(memory_bytes=2**30):
    return Simulated(torch.device(KIND, 0), memory_bytes, KIND)


class OnCard(torch.Tensor):
    """Says that it is on the device, and keeps its values in a host tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        card.hold(values.untyped_storage())
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=torch.device(KIND, 0),
        )
        tensor.inner = values
        return tensor

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.inner = other.inner

    def __repr__(self):
        return f"OnCard({self.inner})"

    def tolist(self):
        return self.cpu().tolist()

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return OnCard(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        tensors, kwargs = [], kwargs or {}

        def unwrap(tensor):
            tensors.append(tensor)
            return _values(tensor)

        host_args = _each_tensor(unwrap, args)
        host_kwargs = {name: _each_tensor(unwrap, value) for name, value in kwargs.items()}
        _refuse_mixing(op, args, tensors)
        leaves = kwargs.get("device") is not None and kwargs["device"].type == "cpu"
        if leaves or _makes_the_host_wait(op, args):
            card.wait(op)
        card.operations += not op.is_view
        host_kwargs |= dict.fromkeys({"device"} & {*kwargs}, "cpu")
        graph = None if op.is_view else card.graph
        described = graph and graph.describe((host_args, host_kwargs))
        values = _compute(op, host_args, host_kwargs)
        if leaves:
            return values
        given = {id(_values(t)): t for t in tensors} if op._schema.is_mutable else {}
        result = _each_tensor(lambda t: given[id(t)] if id(t) in given else OnCard(t), values)
        if graph:
            graph.record(op, described, values)
        return result


def _each_tensor(function, value):
    return each(torch.Tensor, function, value)


def _values(tensor):
    return tensor.inner if isinstance(tensor, OnCard) else tensor


def _refuse_mixing(op, args, tensors):
    if op.overloadpacket in INDEXING:
        tensors = [t for t in args[:1] + args[2:3] if isinstance(t, torch.Tensor)]
    if op is not aten.copy_.default and any(t.ndim and type(t) is not OnCard for t in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")


def _makes_the_host_wait(op, args):
    if op.overloadpacket in INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    # A copy from pageable memory also waits for all that is queued. `upload` does not.
    crosses = op is aten.copy_.default and type(args[0]) is not type(args[1])
    return crosses or op.overloadpacket in WAITING


def _compute(op, args, kwargs):
    if card.is_hollow and op.overloadpacket in CONVOLVING:
        shapes = op(*_each_tensor(lambda t: t.to("meta"), args))
        return _each_tensor(lambda t: torch.zeros_like(t, device="cpu"), shapes)
    if op.overloadpacket not in CONVOLVING or args[0].dtype not in HALVES:
        return op(*args, **kwargs)
    if args[1].dtype != args[0].dtype:
        raise RuntimeError("Input type and weight type should be the same")
    # Tensor cores sum in fp32 and round once. On a CPU, that is also many times faster.
    result = op(*_each_tensor(torch.Tensor.float, args))
    return _each_tensor(lambda t: t.to(args[0].dtype), result)


def _is_cast(value):
    return isinstance(value, OnCard) and value.dtype in (torch.float32, *HALVES)


def _under_autocast(op, policy):
    def kernel(*args, **kwargs):
        key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
        with torch._C._ExcludeDispatchKeyGuard(key):
            has_fp32 = any(_is_cast(t) and t.dtype == torch.float32 for t in tree_leaves(args))
            widens = policy.startswith("FP32") or (policy == "PROMOTE" and has_fp32)
            dtype = torch.float32 if widens else torch.get_autocast_dtype(KIND)
            args, kwargs = tree_map_only(_is_cast, lambda t: t.to(dtype), (args, kwargs))
            return op(*args, **kwargs)

    return kernel


def _cuda_autocast_policies():
    """Each operator that CUDA's autocast knows, and its policy, from torch's own header."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text() + "\n\n"
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        listing = re.search(rf"#define AT_FORALL_{policy}\(_\)(.*?)\n\n", header, re.S)[1]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listing):
            yield getattr(getattr(aten, name), overload or "default"), policy


class _Backend(backend_registration._DummyBackendModule):
    _initialized = True

    def get_amp_supported_dtype(self):
        return list(HALVES)

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, index):
        return contextlib.nullcontext()


def _empty(size, dtype=None, memory_format=None, **_):
    return OnCard(torch.empty(size, dtype=dtype, memory_format=memory_format))


def _empty_strided(size, stride, dtype=None, **_):
    return OnCard(torch.empty_strided(size, stride, dtype=dtype))


def _eye(size, dtype=None, **_):
    return OnCard.__torch_dispatch__(aten.eye.default, (), (size,), {"dtype": dtype})


def _copy_from(source, target, non_blocking=False):
    card.wait("a copy")
    _values(target).copy_(_values(source))
    return target


def _register():
    backend_registration._setup_privateuseone_for_python_backend(KIND, _Backend())
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    kernels.impl("empty.memory_format", _empty, "PrivateUse1")
    kernels.impl("empty_strided", _empty_strided, "PrivateUse1")
    kernels.impl("eye", _eye, "PrivateUse1")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op, policy in _cuda_autocast_policies():
        kernels.impl(op, _under_autocast(op, policy), "AutocastPrivateUse1")
    torch.autograd.set_multithreading_enabled(False)
    torch.autograd.backward = card.failing_at_the_end(torch.autograd.backward)
    return kernels, fallbacks


_LIBRARIES = _register()  # A registration ends when its library is collected.
gc.freeze()  # Or each `release_memory` would walk through all of torch.
