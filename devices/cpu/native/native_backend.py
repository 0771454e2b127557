"""The pool's built-in workloads: generated, built off the caller's thread, and prepared."""

from collections.abc import Sequence

from ....errors import ClosedError, DeviceError
from ....runtime.cache import Cache
from ....runtime.completion import Completion, spawn
from ....runtime.metrics import now
from ....runtime.workers import Workers
from ....workloads.ir.steps.program import Launchable
from ....workloads.passes.rebasing import rebased
from ...codegen import recipe
from ...codegen.host import host_target
from ...codegen.printers.llvm import print_llvm
from ...codegen.templates import printed
from ...commands import Launch, LoopEnd, LoopStart
from ..compiler import MachineCode, load_code
from ..step import PoolParts
from .command_list import CommandList, CompiledLaunch
from .native_step import NativeStep
from .team import Team

_KEPT_KERNELS = 1024


def _print(launch: recipe.KernelRun) -> tuple[str, Sequence[recipe.OpenArgument]]:
    return print_llvm(launch.kernel), launch.kernel.arguments


class NativeExecutable:
    def __init__(self, workload: Launchable, backend: "NativeBackend") -> None:
        self.workload = workload
        shared, self.shifts, self.scalars = rebased(workload)
        self.launches, self.scratch_bytes = printed(shared, backend.target, _print)
        self.code: list[MachineCode] = []
        self._backend = backend

    def build(self) -> Completion[None]:
        return spawn(self._build())

    async def _build(self) -> None:
        builds = [self._backend.build(each.source, self.workload.name) for each in self.launches]
        self.code = [await build for build in builds]


class NativeBackend:
    """Any thread may call. Only the builder's thread compiles, and makes the team."""

    team: Team

    def __init__(self, pool: PoolParts, threads: int, cores: Sequence[int]) -> None:
        """Helper threads run on `cores`, if any are given."""
        self.target = host_target(threads)
        self._pool = pool
        self._cores = cores
        self._builder = Workers(f"{pool.name} build", 1)
        self._builds = Cache[str, Completion[MachineCode]](_KEPT_KERNELS)
        self._is_closed = False

    def compile(self, workload: Launchable) -> NativeExecutable:
        return NativeExecutable(workload, self)

    def build(self, source: str, label: str) -> Completion[MachineCode]:
        """Each source is built once. A failure may have been a passing fault, so it isn't kept."""
        build = self._builds.put(source, fresh := Completion[MachineCode]())
        if build.error is not None:
            self._builds[source] = build = fresh
        if build is fresh:
            self._builder.call(self._build, source, label).forward_to(fresh)
        return build

    def prepare(self, steps: Sequence[Launch | LoopStart | LoopEnd]) -> NativeStep:
        """Their executables have been built."""
        launches: list[CompiledLaunch | LoopStart | LoopEnd] = []
        for step in steps:
            if isinstance(step, Launch):
                pairs = zip(step.executable.launches, step.executable.code, strict=True)
                launches += [CompiledLaunch(step, launch, code) for launch, code in pairs]
            else:
                launches.append(step)
        commands = CommandList(launches, self.target.compute_units)
        if commands.threads > 1:
            self.team.prepare_helpers(0 if self._pool.executor else commands.threads - 1)
        return NativeStep(commands, self.team, self._pool)

    def stop_building(self) -> None:
        self._is_closed = True
        self._builder.close()

    def close(self) -> None:
        """Building has been stopped."""
        self._builds.clear()
        if hasattr(self, "team"):
            self.team.close()

    def _build(self, source: str, label: str) -> MachineCode:
        if self._is_closed:
            raise ClosedError(f"{self._pool.name} closed before {label} was built")
        start = now()
        try:
            if not hasattr(self, "team"):
                self.team = Team(self._pool.name, self.target, self._pool.workers, self._cores)
            code = load_code(source)
        except RuntimeError as error:
            raise DeviceError(f"building {label} on {self._pool.name}: {error}") from error
        self._pool.metrics.count_build()
        self._pool.metrics.report_since(start, label, self._pool.name, "build", {})
        return code
