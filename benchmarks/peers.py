"""PyTorch, torch.compile and JAX, each at its best, from NumPy arrays to NumPy arrays."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from cases import Case, Dialect

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import torch

jax.config.update("jax_enable_x64", True)
torch.set_grad_enabled(False)


class TorchDialect(Dialect):
    def cast(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(torch, dtype), memory_format=torch.contiguous_format)

    def permute(self, x: Any, *axes: int) -> Any:
        return x.permute(axes)

    def max(self, x: Any, axis: int | tuple[int, ...]) -> Any:
        return x.amax(axis)

    def softmax(self, x: Any) -> Any:
        return torch.softmax(x, -1)

    def silu(self, x: Any) -> Any:
        return torch.nn.functional.silu(x)

    def layer_norm(self, x: Any, scale: Any, shift: Any) -> Any:
        return torch.nn.functional.layer_norm(x, scale.shape, scale, shift)


class JaxDialect(Dialect):
    def softmax(self, x: Any) -> Any:
        return jax.nn.softmax(x)

    def silu(self, x: Any) -> Any:
        return jax.nn.silu(x)


def torch_functions(case: Case) -> dict[str, Callable[..., Any]]:
    """From tensors to a dense tensor."""
    dialect = TorchDialect(torch)

    def eager(*tensors: Any) -> Any:
        return case.function(dialect, *tensors).contiguous()

    torch.compiler.reset()
    return {"torch": eager, "torch.compile": torch.compile(eager, dynamic=False)}


def on_cpu(case: Case, arrays: tuple[np.ndarray, ...]) -> dict[str, Callable[[], np.ndarray]]:
    def through_torch(function: Callable[..., Any]) -> np.ndarray:
        return function(*map(torch.from_numpy, arrays)).numpy()

    calls = {name: functools.partial(through_torch, f) for name, f in torch_functions(case).items()}
    return calls | {"JAX": _through_jax(case, arrays, "cpu")}


def on_gpu(case: Case, arrays: tuple[np.ndarray, ...]) -> dict[str, Callable[[], np.ndarray]]:
    def through_pinned(function: Callable[..., Any]) -> np.ndarray:
        pinned = [torch.from_numpy(each).pin_memory() for each in arrays]
        result = function(*[each.cuda(non_blocking=True) for each in pinned])
        result = result.to("cpu", non_blocking=True)  # into PyTorch's pool of pinned memory
        torch.cuda.synchronize()
        return result.numpy()

    def directly(function: Callable[..., Any]) -> np.ndarray:
        return function(*[torch.from_numpy(each).cuda() for each in arrays]).cpu().numpy()

    calls = {
        f"{name}{suffix}": functools.partial(route, function)
        for name, function in torch_functions(case).items()
        for suffix, route in (("", directly), (", pinned", through_pinned))
    }
    return calls | {"JAX": _through_jax(case, arrays, "gpu")}


def _through_jax(case: Case, arrays: tuple[np.ndarray, ...], kind: str) -> Callable[[], np.ndarray]:
    function = jax.jit(functools.partial(case.function, JaxDialect(jax.numpy)))
    device = jax.devices(kind)[0]

    def call() -> np.ndarray:
        with jax.default_device(device):
            return np.asarray(function(*arrays))

    return call
