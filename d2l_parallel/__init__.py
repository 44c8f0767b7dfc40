"""Make a GPU do things at once, and prove that it did.

>>> import torch
>>> import d2l_parallel as dp
>>> xs = [torch.eye(2, device=dp.try_gpu()) * n for n in (2, 3)]
>>> [y.trace().item() for y in dp.run_parallel(torch.square, xs)]
[8.0, 18.0]
"""

from . import kernels
from .charts import explore, plot
from .course.experiments import experiment
from .devices import cpu, doctor, gpu, num_gpus, synchronize, try_all_gpus, try_gpu
from .graphs import graphed
from .kernels.hazards import KernelHazard
from .kernels.launcher import kernel
from .loops import run, run_parallel, run_serial
from .records import Comparison, Measurement, Sweep, load
from .timing import Benchmark, compare, measure, sweep
from .version import __version__ as __version__

__all__ = [
    "Benchmark",
    "Comparison",
    "KernelHazard",
    "Measurement",
    "Sweep",
    "compare",
    "cpu",
    "doctor",
    "experiment",
    "explore",
    "gpu",
    "graphed",
    "kernel",
    "kernels",
    "load",
    "measure",
    "num_gpus",
    "plot",
    "run",
    "run_parallel",
    "run_serial",
    "sweep",
    "synchronize",
    "try_all_gpus",
    "try_gpu",
]
