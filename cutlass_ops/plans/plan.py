"""What all plans share: the path from operands to a launch, a program or a reference result."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cutlass_ops.arguments.errors import DeviceError, EpilogueError, OperandError
from cutlass_ops.arguments.sources import Late
from cutlass_ops.epilogues.evaluate import evaluate
from cutlass_ops.epilogues.sizes import ACCUMULATOR
from cutlass_ops.epilogues.stock import stock_epilogue
from cutlass_ops.epilogues.tracer import Epilogue
from cutlass_ops.frameworks.numpy_arrays import NUMPY, staged_view
from cutlass_ops.frameworks.reading import READERS, stream_handle
from cutlass_ops.planning.hardware import HOPPER, Gpu, as_arch, capability_of
from cutlass_ops.planning.schedule import Schedule
from cutlass_ops.plans.binding import Binding
from cutlass_ops.plans.calls import Call
from cutlass_ops.plans.operands import Operands, is_output, read_operands
from cutlass_ops.plans.options import Options
from cutlass_ops.plans.overlap import OverlapCheck
from cutlass_ops.plans.program import Program
from cutlass_ops.runtime import driver
from cutlass_ops.runtime.loading import load_kernels

_MOST_CALLS = 4096
"""Signatures that a plan remembers. Forgetting one costs planning again, but no compile."""

Scheduler = Callable[[Gpu], Schedule]


def _gpu_of(device: driver.Device) -> Gpu:
    return Gpu(as_arch(f"sm_{device.capability}"), device.sm_count, device.index)


class Plan(ABC):
    def __init__(self, options: Options, activation: Any, epilogue: Callable[..., Any] | None) -> None:
        if activation is not None and epilogue is not None:
            raise EpilogueError(
                "An epilogue is the whole formula, so it cannot go with `activation`. Call the activation inside it."
            )
        self._options = options
        self._is_stock = epilogue is None
        self._epilogue = stock_epilogue(activation) if epilogue is None else Epilogue(epilogue)
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._lock = threading.Lock()

    @abstractmethod
    def _bind(self, operands: Operands) -> tuple[Binding, Scheduler]:
        """Checks the operands against each other. The second result chooses the kernels."""

    @abstractmethod
    def _accumulate(self, arrays: dict[str, Any]) -> Any:
        """The accumulator, with NumPy."""

    def _run(self, objects: dict[str, Any], stream: Any) -> Any:
        values: list[Any] = []
        signature: list[Any] = list(objects)
        try:
            for item in objects.values():
                value, key = READERS[type(item)](item)
                values.append(value)
                signature.append(key)
            call = self._calls[tuple(signature)]
        except Exception:  # A new type, a new signature or a bad operand: the careful path sorts them out.
            call = None
        if call is None:
            operands = read_operands(objects)
            call, values = self._prepare(operands), list(operands.values.values())
            with self._lock:
                if len(self._calls) >= _MOST_CALLS:
                    del self._calls[next(iter(self._calls))]
                self._calls[(*objects, *operands.keys)] = call
        return call.launch(objects, values, stream)

    def _bind_for_device(self, operands: Operands) -> tuple[Binding, Scheduler]:
        """NumPy arrays are checked as they are, and their kernels are chosen for the copies."""
        binding, scheduler = self._bind(operands)
        staged = {name: staged_view(operands.views[name]) for name, t in operands.tensors.items() if t.library is NUMPY}
        if staged:
            _, scheduler = self._bind(replace(operands, views=operands.views | staged))
        return binding, scheduler

    def _prepare(self, operands: Operands) -> Call:
        for name in operands.views:
            tensor = operands.tensors.get(name)
            if tensor is None:
                raise OperandError(
                    f"{name} is a TensorSpec, which has no data. Pass a tensor, or call `lower` or `compile`."
                )
            if tensor.objection is not None:
                raise OperandError(f"{name} {tensor.objection}")
            if is_output(name) and not tensor.library.is_writable:
                raise OperandError(
                    f"{name} is a {tensor.library.name} array, which is immutable. Leave it out, and use the result."
                )
        index = operands.device()
        binding, scheduler = self._bind_for_device(operands)
        given = [view.buffer for view in binding.outputs.values() if view.buffer in operands.views]
        slots = {name: slot for slot, name in enumerate(operands.objects)}
        check_overlap = OverlapCheck(operands.views, given, binding.fusion, slots)
        check_overlap.check(list(operands.values.values()))

        device = driver.device(driver.current_device_index() if index is None else index)
        gpu = _gpu_of(device)
        arch = self._options.arch or gpu.arch
        if capability_of(arch) > gpu.capability or (arch == HOPPER and gpu.arch != HOPPER):
            raise DeviceError(
                f"The plan is for {arch}, but device {device.index} is {gpu.arch}. Leave `arch` out to use the"
                " device's."
            )
        # A kernel for an earlier GPU is chosen within that one's limits, and compiled for this one.
        schedule = scheduler(replace(gpu, arch=arch))
        distinct = {launch.kernel: replace(launch.kernel, arch=gpu.arch) for launch in schedule.launches}
        loaded = dict(zip(distinct, load_kernels(list(distinct.values()), device), strict=True))
        return Call(
            operands, binding, check_overlap, schedule, [loaded[launch.kernel] for launch in schedule.launches], device
        )

    def _lower(self, objects: dict[str, Any], stream: Any) -> Program:
        if stream is not None:
            stream_handle(stream)
        operands = read_operands(objects)
        index = operands.device()
        binding, scheduler = self._bind_for_device(operands)
        has_arrays = any(tensor.library is NUMPY for tensor in operands.tensors.values())
        schedule = scheduler(self._target(index, has_arrays))
        kernels = [
            k
            for launch in schedule.launches
            for k in (launch.alternatives if operands.dynamic else ()) or (launch.kernel,)
        ]
        return Program(kernels, binding.graph)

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
        return Gpu.typical(arch or HOPPER)

    def _reference(self, objects: dict[str, Any]) -> Any:
        operands = read_operands(objects)
        binding, _ = self._bind(operands)
        arrays = {}
        for name, view in operands.views.items():
            if is_output(name):
                continue
            if name not in operands.tensors:
                raise OperandError(
                    f"{name} is a TensorSpec, which has no data to compute a reference from. Pass a tensor."
                )
            tensor = operands.tensors[name]
            array = tensor.library.to_numpy(objects[name], view, operands.values[name], tensor.device)
            arrays[name] = np.zeros_like(array) if name in binding.unread else array
        numbers = {name: operands.values[name] if isinstance(v, Late) else v for name, v in binding.numbers.items()}
        dtypes = {name: view.dtype for name, view in binding.outputs.items()}
        results = evaluate(binding.graph, {**arrays, **numbers, ACCUMULATOR: self._accumulate(arrays)}, dtypes)
        first, tensor = next(iter(operands.tensors.items()))
        results = {name: tensor.library.from_numpy(array, objects[first]) for name, array in results.items()}
        return results if binding.graph.returns_dict else results["D"]
