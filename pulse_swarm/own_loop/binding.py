"""Which of a module's parameters is which of a run's tensors."""

from collections.abc import Mapping

from torch import Tensor, nn

from pulse_swarm.errors import PulseError

# What DistributedDataParallel, torch.compile and activation checkpointing put into names.
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def bind(module: nn.Module, run: Mapping[str, Tensor]) -> dict[str, nn.Parameter]:
    """The parameter for each of the run's tensors. Frozen parameters may stay outside the run."""
    exact = dict(module.named_parameters(remove_duplicate=False))
    unwrapped = {_unwrapped(name): parameter for name, parameter in exact.items()}
    buffers = {_unwrapped(name) for name, _ in module.named_buffers()}
    bound: dict[str, nn.Parameter] = {}
    names: dict[nn.Parameter, str] = {}
    remedy = "use the run's own model, or found the run on this one's named_parameters()"
    for name, tensor in run.items():
        parameter = exact.get(name, unwrapped.get(_unwrapped(name)))
        if parameter is None:
            kind = "a buffer" if _unwrapped(name) in buffers else "no parameter"
            raise PulseError(f"the run's tensor {name!r} is {kind} of this module; {remedy}")
        if parameter.shape != tensor.shape:
            raise PulseError(
                f"{name!r} has shape {list(parameter.shape)} here and {list(tensor.shape)} in the run; {remedy}"
            )
        if parameter in names:
            raise PulseError(f"{names[parameter]!r} and {name!r} are tied here but not in the run; {remedy}")
        bound[name], names[parameter] = parameter, name
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and parameter not in names:
            raise PulseError(f"the run has no tensor for the parameter {name!r}; freeze it, or {remedy}")
    return bound
