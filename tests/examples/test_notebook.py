"""The notebook, run as Jupyter runs it: on one asyncio loop, with a task for each cell."""

import ast
import asyncio
import json
from pathlib import Path

import pytest

import treadle as td

NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"


def test_one_scheduler_serves_every_cell():
    names = {}
    with asyncio.Runner() as runner:
        for cell in json.loads(NOTEBOOK.read_text())["cells"]:
            if cell["cell_type"] == "code":
                source = "".join(cell["source"])
                runner.run(eval(compile(source, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names))
        assert names["peak"] == pytest.approx(3**0.5, rel=1e-5)
        with pytest.raises(td.ClosedError):
            runner.run(names["s"].run(int))
