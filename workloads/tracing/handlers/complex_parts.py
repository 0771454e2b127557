"""The parts of complex numbers, and the list of the functions that are recorded for them."""

import operator
from typing import Any

import numpy as np

from ...ir.primitives import Part
from ..registry import TAKES_COMPLEX, implements
from ..tracers import nodes
from ..tracers.tracer import ReadOnlyTracer, Tracer, as_tracer, fresh


def _part(x: Tracer, part: Part) -> Tracer:
    return fresh(nodes.apply_view(x.node, part)) if x.is_scalar else x.through(part)


@implements(np.real)
def real(x: Tracer) -> Tracer:
    return _part(x, Part(0)) if x.dtype.kind == "c" else x


@implements(np.imag)
def imag(x: Any) -> Tracer:
    if x.dtype.kind == "c":
        return _part(x, Part(1))
    zeros: Any = np.zeros_like(x)
    return zeros[()] if x.is_scalar else ReadOnlyTracer(x.recording, zeros.node)


@implements(np.ndarray.conj, np.ndarray.conjugate)
def conjugate(x: Any) -> Any:
    return np.conjugate(x) if x.dtype.kind == "c" else x


@implements(np.angle)
def angle(x: Any, deg: bool = False) -> Any:
    x = as_tracer(x)
    radians = np.arctan2(x.imag if x.dtype.kind == "c" else 0, x.real)
    return radians * (180 / np.pi) if deg else radians


_NAMES = """
    real imag angle ndarray.conj ndarray.conjugate astype ndarray.astype where power ndarray.__pow__
    copy ndarray.copy copyto fill_diagonal ndarray.fill
    empty_like zeros_like ones_like full_like meshgrid
    array empty zeros ones full diag tril triu
    sum mean cumsum any all count_nonzero trace diff linalg.norm linalg.vector_norm polyval
    ndarray.__getitem__ ndarray.__setitem__ take take_along_axis fft.fftshift fft.ifftshift
    reshape ndarray.reshape ravel ndarray.flatten squeeze expand_dims atleast_1d atleast_2d
    atleast_3d transpose ndarray.transpose matrix_transpose swapaxes moveaxis rollaxis flip flipud
    fliplr rot90 broadcast_to broadcast_arrays split array_split hsplit vsplit dsplit diagonal
    unstack lib.stride_tricks.sliding_window_view
    concatenate stack vstack hstack dstack column_stack append delete tile repeat roll pad
    matmul linalg.matmul dot vdot vecdot linalg.vecdot inner outer kron tensordot einsum
    shape ndim size result_type can_cast iscomplexobj isrealobj
"""
TAKES_COMPLEX.update(operator.attrgetter(*_NAMES.split())(np))
TAKES_COMPLEX.update([(np.add, "reduce"), (np.add, "accumulate")])
TAKES_COMPLEX.update((ufunc, "outer") for ufunc in (np.add, np.subtract, np.multiply, np.equal))
