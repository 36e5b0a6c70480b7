"""A tensor that says it is on a GPU and follows CUDA's rules, while a tensor on the host holds its values."""

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map

from tests.gpu.simulated.card import card

CPU = torch.device("cpu")
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host must wait for these, to learn a value or the size of the result.
_WAITING = {"_local_scalar_dense", "nonzero", "_unique2", "equal", "masked_select", "bincount"}
_RESHAPING = {"squeeze_", "unsqueeze_", "transpose_", "t_", "resize_", "as_strided_"}


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device):
        card.hold(host.untyped_storage())
        card.opened.add(device.index)
        with torch.inference_mode(host.is_inference()):
            self = torch.Tensor._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=device
            )
        self.host = host
        return self

    def __repr__(self):
        return f"CudaTensor({self.host!r}, {self.device})"

    def __deepcopy__(self, memo):
        return self.detach().clone()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(
                f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first."
            )
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
            return operator.decompose(*args, **kwargs or {})  # inference mode hands these over whole
        return run(operator, *args, **kwargs or {})


def on_host(value):
    return value.host if isinstance(value, CudaTensor) else value


def compute(operator, /, *args, **kwargs):
    """scripts/bench_cards replaces this, to count the memory of models that are too large to compute."""
    return operator(*args, **kwargs)


def run(operator, /, *args, **kwargs):
    """Check and count a call as CUDA would see it, and compute it on the host."""
    name = operator._schema.name.partition("::")[2]
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    source = next((tensor.device for tensor in tensors if tensor.is_cuda), CPU)
    target = torch.device(kwargs.get("device") or source)
    if target.type == "cuda" and target.index is None:
        target = torch.device("cuda", card.current)
    if target.type == "cuda" and kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name == "copy_":
        _count_copy(args[1].device, args[0].device, args[0].nbytes, any(args[2:]))
    elif name == "_to_copy":
        size = args[0].numel() * (kwargs.get("dtype") or args[0].dtype).itemsize
        _count_copy(source, target, size, kwargs.get("non_blocking"))
    else:
        _require_one_device(operator, name, args, tensors)
    card.counts["operators"] += not operator.is_view
    card.counts["syncs"] += name in _WAITING or (name in _INDEXING and any(map(_stalls, args[1])))

    host_args, host_kwargs = tree_map(on_host, (args, kwargs))
    if "device" in kwargs:
        host_kwargs["device"] = CPU if target.type == "cuda" else target
    result = compute(operator, *host_args, **host_kwargs)
    if name in _RESHAPING or "out" in kwargs:
        for tensor in tensors:
            _follow_shape(tensor)
    written = {id(on_host(tensor)): tensor for tensor in tensors} if operator._schema.is_mutable else {}

    def wrap(value):
        if id(value) in written:
            return written[id(value)]
        return (
            CudaTensor(value, target) if isinstance(value, torch.Tensor) and target.type == "cuda" else value
        )

    return tree_map(wrap, result)


def _count_copy(source, target, size, non_blocking):
    if source.type != target.type:
        card.counts["bytes_up" if target.type == "cuda" else "bytes_down"] += size
        card.counts["syncs"] += not (non_blocking and target.type == "cuda")


def _stalls(index):
    """A mask has to be counted, and indices on the host have to be copied."""
    return index is not None and (index.dtype == torch.bool or not index.is_cuda)


def _require_one_device(operator, name, args, tensors):
    if name in _INDEXING and args[0].is_cuda:  # indices may lie on the host
        tensors = [t for t in tensors if t.is_cuda or not any(t is index for index in args[1])]
    written = args[0] if operator._schema.is_mutable and args else None
    # So may a single number that is only read.
    devices = {str(t.device) for t in tensors if t.is_cuda or t.ndim or t is written}
    if len(devices) > 1:
        found = " and ".join(sorted(devices))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found} in {operator}")


def _follow_shape(tensor):
    if not tensor.is_cuda or (tensor.shape, tensor.stride()) == (tensor.host.shape, tensor.host.stride()):
        return
    was_meta = torch._C._meta_in_tls_dispatch_include()
    with no_dispatch():
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            tensor.as_strided_(tensor.host.shape, tensor.host.stride(), tensor.host.storage_offset())
        finally:
            torch._C._set_meta_in_tls_dispatch_include(was_meta)
