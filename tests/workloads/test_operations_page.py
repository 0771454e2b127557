"""The tables in docs/operations.md list exactly what is recorded."""

import operator
import re
from pathlib import Path

import numpy as np

from treadle.workloads import functions
from treadle.workloads.reference.elementwise import UFUNCS
from treadle.workloads.tracing import protocols
from treadle.workloads.tracing.registry import HANDLERS
from treadle.workloads.tracing.tracers.tracer import ArrayTracer

PAGE = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()


def listed(heading, pattern=r"`([\w.]+)`"):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return {
        name for row in re.findall(r"^\|.*", section, re.M) for name in re.findall(pattern, row)
    }


def test_numpys_functions():
    recorded = {getattr(*key) if isinstance(key, tuple) else key for key in [*UFUNCS, *HANDLERS]}
    methods = {key for key in recorded if getattr(key, "__objclass__", None) is np.ndarray}
    documented = {operator.attrgetter(name)(np) for name in listed("NumPy's functions")}
    assert documented == recorded - methods


def test_arrays_methods():
    from_tables = {name for name in protocols.members() if not name.startswith("_")}
    assert listed("Arrays' methods") == from_tables | {"shape", "dtype", "ndim", "size"}
    assert all(hasattr(ArrayTracer, name) for name in listed("Arrays' methods"))


def test_treadles_functions():
    assert listed("Treadle's functions", r"`td\.(\w+)\(") == set(functions.__all__)
