"""Treadle runs array work from async Python on every CPU core and OpenCL device at once."""

from .devices.cpu.cpu_entry import Cpu
from .devices.cpu.pool_settings import SchedulerType
from .devices.device import Device
from .devices.opencl.opencl_entry import OpenCL
from .devices.processes.processes_entry import Processes
from .errors import (
    Busy,
    ClosedError,
    DeviceError,
    JobCancelled,
    MemoryExportError,
    MemoryImportError,
    OutOfMemoryError,
    TreadleError,
    UnsupportedError,
    ValidationError,
)
from .interop.onnx import load_onnx
from .memory.export import ExportedDescriptor
from .memory.handle import ITensorHandle
from .memory.info import TensorInfo
from .memory.kinds import MemorySource
from .memory.manager import WorkingMemoryManager
from .runtime.metrics import Event
from .runtime.priority import Priority
from .scheduler.api import Scheduler, Stats, open_scheduler
from .scheduler.blocking import BlockingHandle, BlockingJob, BlockingScheduler
from .scheduler.jobs.job import Job
from .scheduler.profile import Profile
from .scheduler.streaming.rows import Each
from .scheduler.streaming.stage import Stage
from .scheduler.streaming.stream import Outcome
from .workloads.custom import workload
from .workloads.functions import (
    avg_pool2d,
    cast,
    conv2d,
    dequantize,
    elu,
    erf,
    fori_loop,
    gelu,
    hard_sigmoid,
    hard_swish,
    layer_norm,
    leaky_relu,
    log_softmax,
    max_pool2d,
    quantize,
    relu,
    resize,
    rms_norm,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from .workloads.graph import Graph, trace
from .workloads.ir.extern import Kernel
from .workloads.ir.hints import Hints, Strategy
from .workloads.pipeline import Pipeline, pipeline

__all__ = [
    "BlockingHandle",
    "BlockingJob",
    "BlockingScheduler",
    "Busy",
    "ClosedError",
    "Cpu",
    "Device",
    "DeviceError",
    "Each",
    "Event",
    "ExportedDescriptor",
    "Graph",
    "Hints",
    "ITensorHandle",
    "Job",
    "JobCancelled",
    "Kernel",
    "MemoryExportError",
    "MemoryImportError",
    "MemorySource",
    "OpenCL",
    "OutOfMemoryError",
    "Outcome",
    "Pipeline",
    "Priority",
    "Processes",
    "Profile",
    "Scheduler",
    "SchedulerType",
    "Stage",
    "Stats",
    "Strategy",
    "TensorInfo",
    "TreadleError",
    "UnsupportedError",
    "ValidationError",
    "WorkingMemoryManager",
    "avg_pool2d",
    "cast",
    "conv2d",
    "dequantize",
    "elu",
    "erf",
    "fori_loop",
    "gelu",
    "hard_sigmoid",
    "hard_swish",
    "layer_norm",
    "leaky_relu",
    "load_onnx",
    "log_softmax",
    "max_pool2d",
    "open_scheduler",
    "pipeline",
    "quantize",
    "relu",
    "resize",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "trace",
    "workload",
]
