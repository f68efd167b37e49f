"""What all plans share: the path from operands to a launch, a program or a reference result."""

from __future__ import annotations

import contextlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from cutlass_ops.api.binding import bind_epilogue
from cutlass_ops.api.call import Call
from cutlass_ops.api.options import Options, buildable, read_options
from cutlass_ops.api.overlap import OverlapCheck
from cutlass_ops.api.program import Program
from cutlass_ops.arguments.composites import FORMAT, labels_with_parts, part_of, spread
from cutlass_ops.arguments.dtypes import DType
from cutlass_ops.arguments.errors import DeviceError, EpilogueError, OperandError, UnsupportedError
from cutlass_ops.arguments.locks import Lock
from cutlass_ops.arguments.views import View, packed
from cutlass_ops.emitter.kernels import HOPPER, Tile, capability_of
from cutlass_ops.epilogues.epilogue_function import EpilogueFunction, default_epilogue
from cutlass_ops.epilogues.graph import ACCUMULATOR, SEED
from cutlass_ops.epilogues.tracer import TensorOperand
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import Schedule
from cutlass_ops.frameworks.library import HOST
from cutlass_ops.frameworks.numpy_arrays import NUMPY, staged_view
from cutlass_ops.frameworks.reading import matcher, quick_key, stream_handle
from cutlass_ops.lowering.binding import Binding, CallSpec, Launcher
from cutlass_ops.lowering.operands import Gathered, Operands, is_output, read_operands
from cutlass_ops.runtime import driver
from cutlass_ops.tuning.records import has_records, keep, problem_of, tuned_config

_MAX_CALLS = 4096
"""Signatures that a plan remembers. Forgetting one costs planning again, but no compile."""
_MAX_ALTERNATIVES = 8
"""Calls for one signature, which differ in what else the function read: training and evaluating, for example."""

_plans: weakref.WeakSet[Plan] = weakref.WeakSet()
_plans_lock = Lock()


def _gpu_of(device: driver.Device) -> Gpu:
    return Gpu(buildable(f"sm_{device.capability}"), device.sm_count, device.index, device.model)


def _on_device(operands: Operands) -> Operands:
    staged = {name: staged_view(operands.views[name]) for name, t in operands.tensors.items() if t.library is NUMPY}
    return replace(operands, views=operands.views | staged) if staged else operands


class Plan(ABC):
    _kind: str
    """Its name in tuning records."""
    _has_default_epilogue = False
    """Whether its formula is the one with alpha and beta."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._start()

    def _start(self) -> None:
        self._calls: dict[tuple[Any, ...], tuple[Call, ...]] = {}
        self._quick_calls: dict[tuple[Any, ...], tuple[tuple[Callable[..., bool], Call], ...]] = {}
        """The latest of those calls again, by a key that is quicker to make but does not tell all apart."""
        self._lock = Lock()
        with _plans_lock:
            _plans.add(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy traces and plans for itself."""
        return {name: value for name, value in vars(self).items() if name not in ("_calls", "_quick_calls", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def reference(self, /, *args: Any, stream: Any = None, **kwargs: Any) -> Any:
        """What `run` returns for these arguments, computed with NumPy in float64 and rounded once.

        It writes to no operand.
        """
        return self._reference(self._read(*self._gather(*args, **kwargs)))

    def lower(self, /, *args: Any, stream: Any = None, **kwargs: Any) -> Program:
        """The kernels that `run` would launch for these arguments, not yet compiled.

        `TensorSpec`s may stand for the tensors.
        """
        if stream is not None:
            stream_handle(stream)
        return self._lower(self._read(*self._gather(*args, **kwargs)))

    def compile(self, /, *args: Any, **kwargs: Any) -> Program:
        """`lower(...).compile()`"""
        return self.lower(*args, **kwargs).compile()

    @abstractmethod
    def _gather(self, /, *args: Any, **kwargs: Any) -> Gathered:
        """Takes `run`'s arguments, apart from the stream."""

    @abstractmethod
    def _bind(self, operands: Operands) -> Binding:
        """Checks the operands against each other."""

    def _read(self, objects: dict[str, Any], extras: Any) -> Operands:
        return read_operands(objects, extras)

    def _with_outputs(self, operands: Operands, outputs: Sequence[View]) -> Operands:
        """As if the caller had passed buffers like these, which would have been allocated."""
        views = {view.buffer: view for view in outputs}
        objects = {**operands.objects, **dict.fromkeys(filter(is_output, views))}
        return replace(operands, objects=objects, views=operands.views | views)

    def _run(self, objects: dict[str, Any], stream: Any, key: Hashable = None, extras: Any = None) -> Any:
        """`key` stands for what the plan gathered beside the operands, and is that itself unless `extras` is given."""
        try:
            quick, values, tensors = quick_key(key, objects)
            known = self._quick_calls[quick]
        except Exception:  # A new type, a new call or a bad operand: the careful path sorts them out.
            known = ()
        for matches, call in known:
            is_current = matches(*tensors) and not (call.has_changed and call.has_changed())
            if is_current and (not call.fits or call.fits(objects, values)):  # `serves`, without a further frame
                return call.launch(objects, values, stream)
        if (parts := spread(objects)) is not objects:
            return self._run(parts, stream, key, extras)
        operands = self._read(objects, key if extras is None else extras)
        signature, values = (key, *objects, *operands.keys), list(operands.values.values())
        for call in self._calls.get(signature, ()):
            if call.serves(objects, values):
                break
        else:
            self._remember(self._calls, signature, call := self._prepare(operands))
        with contextlib.suppress(KeyError):  # The process has seen too many types.
            quick, _, tensors = quick_key(key, objects)
            self._remember(self._quick_calls, quick, (matcher(tensors), call))
        return call.launch(objects, values, stream)

    def _remember(self, table: dict[Any, tuple[Any, ...]], key: Hashable, entry: Any) -> None:
        with self._lock:
            if key not in table and len(table) >= _MAX_CALLS:
                del table[next(iter(table))]
            table[key] = (entry, *table.get(key, ())[: _MAX_ALTERNATIVES - 1])

    def _bind_for_device(self, operands: Operands) -> Binding:
        """NumPy arrays are checked as they are, and their kernels are chosen for the copies."""
        binding, staged = self._bind(operands), _on_device(operands)
        return binding if staged is operands else replace(binding, planner=self._bind(staged).planner)

    def _prepare(self, operands: Operands) -> Call:
        for name in operands.views:
            tensor = operands.tensors.get(name)
            if tensor is None:
                raise OperandError(
                    f"{name} is a TensorSpec, which has no data. Pass a tensor, or call `lower` or `compile`."
                )
            if tensor.objection is not None:
                raise OperandError(f"{name} {tensor.objection}")
        operands.check_data()
        index = operands.device()
        binding = self._bind_for_device(operands)
        given = [view.buffer for view in binding.outputs if view.buffer in operands.views]
        for name in given:
            if (tensor := operands.tensors[name]).is_read_only:
                raise OperandError(
                    f"{name} is a read-only {tensor.library.name} array. Pass a writable one, or leave it out and use"
                    " the result."
                )
        slots = {name: slot for slot, name in enumerate(operands.objects)}
        check_overlap = OverlapCheck(operands.views, given, binding.in_place, slots)
        check_overlap.check(list(operands.values.values()))

        device = driver.device(driver.current_device_index() if index is None else index)
        gpu = self._gpu_for(device)
        schedule = binding.schedule(gpu, self._tuned(_on_device(operands), binding, gpu))
        return Call(operands, binding, check_overlap, schedule, device)

    def _launcher(self, operands: Operands, binding: Binding, schedule: Schedule, device: driver.Device) -> Launcher:
        """For tensors that are known not to overlap."""
        return Call(operands, binding, OverlapCheck({}, [], set(), {}), schedule, device).launch

    def _gpu_for(self, device: driver.Device) -> Gpu:
        """Within the limits of the plan's `arch`."""
        gpu = _gpu_of(device)
        arch = self._options.arch or gpu.arch
        if capability_of(arch) > gpu.capability or (arch == HOPPER and gpu.arch != HOPPER):
            raise DeviceError(
                f"The plan is for {arch}, but device {device.index} is {gpu.arch}. Leave `arch` out to use the"
                " device's."
            )
        return replace(gpu, arch=arch, runs_on=gpu.arch)

    def _problem(self, operands: Operands, binding: Binding, gpu: Gpu) -> str:
        """What a tuning record is kept by."""
        return problem_of(f"{self._kind}{', tf32' * self._options.allow_tf32}", operands, binding, gpu.arch)

    def _tuned(self, operands: Operands, binding: Binding, gpu: Gpu) -> Config | None:
        if operands.dynamic or binding.is_joined or not has_records():
            return None
        return tuned_config(self._problem(operands, binding, gpu), binding, gpu)

    def _keep_tuned(self, operands: Operands, binding: Binding, gpu: Gpu, winner: Config, time: float) -> None:
        keep(self._problem(operands, binding, gpu), gpu, winner, time)
        self._forget_all_calls()

    @staticmethod
    def _forget_all_calls() -> None:
        """So that every plan looks at the tuning records again."""
        with _plans_lock:
            for plan in _plans:
                with plan._lock:
                    plan._calls.clear()
                    plan._quick_calls.clear()

    def _lower(self, operands: Operands) -> Program:
        index = operands.device()
        binding = self._bind_for_device(operands)
        has_arrays = any(tensor.library is NUMPY for tensor in operands.tensors.values())
        operands = operands.with_seed(1) if binding.draws else operands
        spec = CallSpec.of(self, _on_device(operands), self._target(index, has_arrays))
        return Program(spec.kernels(binding), None if len(binding.steps) > 1 else binding.epilogue, spec)

    def _target(self, index: int | None, has_arrays: bool = False) -> Gpu:
        """The device that `run` would use, or else a typical one of the plan's architecture."""
        arch = self._options.arch
        try:
            if index is None and has_arrays:
                index = driver.current_device_index()
            device = None if index is None else driver.device(index)
        except DeviceError:
            device = None
        if device is not None and arch in (None, _gpu_of(device).arch):
            return _gpu_of(device)
        runs_here = device is not None and arch not in (None, HOPPER) and capability_of(str(arch)) < device.capability
        return replace(Gpu.typical(arch or HOPPER), runs_on=_gpu_of(device).arch if device and runs_here else None)

    def _reference(self, operands: Operands) -> Any:
        operands.check_data()
        binding = self._bind(operands)
        if binding.draws and SEED not in operands.objects:
            from cutlass_ops.frameworks.torch_random import draw_seed

            operands = operands.with_seed(draw_seed(HOST if (index := operands.device()) is None else index))
        values = dict(operands.values)
        outputs = {view.buffer for view in binding.outputs}
        for name, view in operands.views.items():
            tensor = operands.tensors.get(name)
            if name in outputs and not (tensor and binding.keeps_outputs):
                del values[name]
            elif tensor is None:
                raise OperandError(
                    f"{name} is a TensorSpec, which has no data to compute a reference from. Pass a tensor."
                )
            else:
                values[name] = tensor.library.to_numpy(operands.objects[name], view, values[name], tensor.device)
        first, tensor = next(iter(operands.tensors.items()))
        arrays = binding.evaluate(values)
        return binding.results(
            {name: tensor.library.from_numpy(arrays[name], operands.objects[first]) for name in arrays}
        )


class EpiloguePlan(Plan):
    """One with an accumulator. These share their keywords and their epilogue."""

    _KEYWORDS: ClassVar[tuple[str, ...]] = ()
    """Those of its `run` that other plans do not have."""
    _axes: tuple[int, ...] | None = None
    """The order in which the user sees the accumulator's axes, if it is not a matrix or a batch of them."""

    def __init__(
        self,
        *,
        activation: str | tuple[Any, ...] | None = None,
        epilogue: Callable[..., Any] | None = None,
        element: Any = None,
        element_A: Any = None,
        element_B: Any = None,
        element_C: Any = None,
        element_D: Any = None,
        element_accumulator: Any = None,
        layout: Any = None,
        layout_A: Any = None,
        layout_B: Any = None,
        layout_C: Any = None,
        layout_D: Any = None,
        allow_tf32: bool = False,
        fast_accum: bool = False,
        arch: str | None = None,
        api: int | None = None,
        tile: Tile | None = None,
        scheduler: str = "auto",
        split_k: int | tuple[str, int] | None = None,
        deterministic: bool = True,
        stock: bool = False,
    ) -> None:
        super().__init__(read_options(dict(locals())))
        if stock and self._kind != "gemm":
            raise UnsupportedError(f"Only Gemm has stock kernels. Leave `stock` out of {type(self).__name__}.")
        self._check_options()
        if activation is not None and epilogue is not None:
            raise EpilogueError(
                "An epilogue is the whole formula, so it cannot go with `activation`. Call the activation inside it."
            )
        self._has_default_epilogue = epilogue is None
        self._epilogue = EpilogueFunction(
            default_epilogue(activation) if epilogue is None else epilogue,
            self._KEYWORDS,
            self._axes,
            self._kind == "gemm",
        )

    def _check_options(self) -> None:
        """Refuses the constructor's keywords that this kind of plan has no kernel for."""
        return

    def _bind_epilogue(self, operands: Operands, own: Sequence[str], dtype: DType, shape: Sequence[int]) -> Binding:
        """To an accumulator of this type and shape. `own` names the operands that make it, A first."""
        if self._kind not in ("gemm", "grouped"):
            operands.without([*filter(is_output, operands.objects)]).refuse_composites()
        for view in operands.views.values():
            self._options.check_declared(view)
        kind, device, _ = operands.facts.get(own[0], (None, 0, 0))  # It is of A's library, and on its device.
        accumulator, factors = TensorOperand(packed(ACCUMULATOR, dtype, shape), kind, device), own[:2]
        if part_of(own[0], FORMAT) in operands.fixed:  # The output has the other's type.
            factors = factors[1:]
        like = operands.views[factors[0]].dtype.storage
        binding = bind_epilogue(
            self._epilogue,
            self._has_default_epilogue,
            operands.without(labels_with_parts(own)),
            accumulator,
            like,
            self._options,
        )
        if self._kind == "grouped" and (binding.draws or binding.epilogue.fetched):
            raise EpilogueError(
                "A grouped epilogue cannot hold dropout or an index. Do that before the call or after it."
            )
        return binding
