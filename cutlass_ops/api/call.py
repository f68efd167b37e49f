"""A call that has been checked, planned and loaded. Repeating it only fills in addresses and launches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from cutlass_ops.api.overlap import OverlapCheck
from cutlass_ops.arguments.errors import OperandError
from cutlass_ops.arguments.packing import Template
from cutlass_ops.arguments.sources import Deferred
from cutlass_ops.emitter.kernels import fields_of
from cutlass_ops.epilogues.graph import SEED, SEED_ADDRESS
from cutlass_ops.epilogues.tracer import aliases_among, is_same
from cutlass_ops.families.schedule import SCRATCH, ZEROED, Launch, Schedule
from cutlass_ops.frameworks.library import Library
from cutlass_ops.frameworks.numpy_arrays import NUMPY, Staged
from cutlass_ops.frameworks.pointers import POINTERS
from cutlass_ops.frameworks.reading import stream_handle
from cutlass_ops.lowering.binding import Binding
from cutlass_ops.lowering.operands import Operands
from cutlass_ops.runtime.driver import LEGACY_STREAM, Device
from cutlass_ops.runtime.launching import Clearing, encoder
from cutlass_ops.runtime.loading import load_kernels
from cutlass_ops.runtime.memory import StreamBuffer

_MAX_RECENT = 4096
_recent: dict[tuple[Any, ...], tuple[Any, ...]] = {}
"""Checked and packed launches, by their call, stream, addresses and numbers. A model's come round again."""


def _guard(operands: Operands, binding: Binding) -> Callable[[Mapping[str, Any], Sequence[Any]], bool] | None:
    guards = binding.guards
    names = [*operands.tensors] if any(trace.aliases is not None for trace in binding.traces) else []
    aliases = aliases_among({name: id(operands.objects[name]) for name in names})

    def fits(objects: Mapping[str, Any], values: Sequence[Any]) -> bool:
        if names and aliases_among({name: id(objects[name]) for name in names}) != aliases:
            return False
        numbers = dict(zip(objects, values, strict=True))
        try:
            return all(is_same(each.value(numbers), value) for each, value in guards)
        except OperandError:  # A new trace shows the line.
            return False

    return fits if guards or names else None


def _takes_seed(launch: Launch) -> bool:
    return Deferred(SEED) in launch.arguments.scalars.values()


def _drawing() -> Callable[[dict[str, Any], Device, int], tuple[int, int]]:
    from cutlass_ops.frameworks.torch_random import draw

    return draw


class Call:
    """Shared by threads, and so never changed after it is made."""

    def __init__(
        self,
        operands: Operands,
        binding: Binding,
        check_overlap: OverlapCheck,
        schedule: Schedule,
        device: Device,
    ) -> None:
        libraries = {name: tensor.library for name, tensor in operands.tensors.items()}
        self._first, self._library = next(iter(libraries.items()))
        streamed = list(dict.fromkeys(library for library in libraries.values() if library.has_streams))
        self._streamed: list[Library] = streamed
        self._allocator = self._library if self._library.has_streams or not streamed else streamed[0]
        self._current_stream = self._allocator.current_stream if len(streamed) < 2 else self._refuse_mixed
        self._device, self._index = device, device.index
        self._check_overlap = check_overlap.check
        self._memory_checks = operands.memory_checks()
        self._refuse_recording = next(filter(None, (library.refuse_recording for library in streamed)), None)
        self._token = object()
        """Stands for it among the recent launches, which must not keep its function alive."""

        checks = [trace.check for trace in binding.traces if trace.check]
        self.has_changed = (lambda: any(each() for each in checks)) if len(checks) > 1 else next(iter(checks), None)
        """Whether something that the function read, other than its operands, has changed."""
        self.fits = _guard(operands, binding)
        """Whether a call with the same signature takes the same way through the function."""

        self._outputs = {view.buffer for view in binding.outputs}
        self._unread = self._outputs - (operands.views.keys() if binding.keeps_outputs else set())
        self._results = binding.results
        self._allocated = [view for view in binding.outputs if view.buffer not in operands.views]
        self._written = [(n, note) for n in self._outputs if n in libraries and (note := libraries[n].note_written)]
        self._on_pointers = [name for name in self._outputs if libraries.get(name, self._library) is POINTERS]
        self._hooked = {name: library for name, library in libraries.items() if library.needs_hooks}
        self._on_host = {name: operands.views[name] for name, library in libraries.items() if library is NUMPY}
        if self._library is NUMPY:
            self._on_host |= {view.buffer: view for view in self._allocated}

        self._zeroed_bytes = schedule.workspace[ZEROED]
        self._clear = Clearing(self._zeroed_bytes, device) if self._zeroed_bytes else None
        self._workspace_bytes = sum(schedule.workspace.values())
        self._draw = _drawing() if binding.draws and SEED not in operands.objects else None
        seeds = (SEED, SEED_ADDRESS) if self._draw else ()
        names = [*operands.objects, *(view.buffer for view in self._allocated), *seeds, ZEROED, SCRATCH]
        self._slots = {name: slot for slot, name in enumerate(names)}
        self._launches = [
            (
                kernel.for_launch(launch.arguments.settings),
                Template(fields_of(launch.kernel), launch.arguments, self._slots, partial(encoder, device)).pack,
            )
            for launch, kernel in zip(schedule.launches, load_kernels(schedule.kernels, device), strict=True)
        ]
        is_plain = (
            len(self._launches) == 1
            and not binding.draws
            and not (self._workspace_bytes or self._on_host or self._hooked)
        )
        self._only_kernel = self._launches[0][0] if is_plain else None
        # As a key, 0.0 would pass for -0.0.
        self._is_repeatable = not any(key.is_zero and key.kind == "float" for key in operands.numbers.values())
        self._seeded = [number for number, launch in enumerate(schedule.launches) if _takes_seed(launch)]
        self._seed_slots = [self._slots[name] for name in (SEED, SEED_ADDRESS) if self._seeded]

    def _refuse_mixed(self, device: int) -> int:
        names = " and ".join(library.name for library in self._streamed)
        raise OperandError(f"The operands come from {names}, which each have their own current stream. Pass `stream=`.")

    def serves(self, objects: Mapping[str, Any], values: Sequence[Any]) -> bool:
        """For a call with its signature."""
        return not (self.has_changed and self.has_changed()) and (not self.fits or self.fits(objects, values))

    def launch(self, objects: dict[str, Any], values: list[Any], stream: Any) -> Any:
        """`objects` and `values` are this call's own, and get the allocated outputs added."""
        if self._refuse_recording:
            self._refuse_recording(objects)
        if stream is None:
            handle = self._current_stream(self._index)
        elif (handle := stream_handle(stream)) == LEGACY_STREAM:
            handle = 0
        for view in self._allocated:
            objects[view.buffer], address = self._library.empty(view, self._index, handle)
            values.append(address)
        if self._draw:
            values += self._draw(objects, self._device, handle)

        if (kernel := self._only_kernel) is not None:  # The usual case, where every microsecond shows.
            prepared = _recent.get((self._token, handle, *values)) or self._prepare(objects, values, handle)
            if status := kernel.start(*prepared):
                kernel.recover(status, prepared)
        elif self._on_host or self._hooked:
            self._check(objects, values)
            self._launch_with_exchanges(objects, values, handle)
        else:
            self._launch(objects, values, handle)
        for name, note_written in self._written:
            note_written((objects[name],))
        for name in self._on_pointers:
            written = objects[name].last_write
            written.handle, written.stream = handle, stream
        return self._results(objects)

    def _check(self, objects: Mapping[str, Any], values: list[Any]) -> None:
        for name, size, check in self._memory_checks:
            check(name, objects[name], size)
        self._check_overlap(values)

    def _prepare(self, objects: Mapping[str, Any], values: list[Any], stream: int) -> tuple[Any, ...]:
        self._check(objects, values)
        ((kernel, pack),) = self._launches
        prepared = kernel.prepare(pack(values), stream)
        if self._is_repeatable:
            self._keep(prepared, values, stream)
        return prepared

    def _prepare_all(self, objects: Mapping[str, Any] | None, values: list[Any], stream: int) -> tuple[Any, ...]:
        """Before any launch, so that a number which does not fit is refused in time. Without `objects`, unchecked."""
        if objects is not None:
            self._check(objects, values)
        prepared = tuple([(kernel, kernel.prepare(pack(values), stream)) for kernel, pack in self._launches])
        if self._is_repeatable and objects is not None:
            self._keep(prepared, values, stream)
        return prepared

    def _with_seed(self, objects: Mapping[str, Any] | None, values: list[Any], stream: int) -> list[Any]:
        """A new seed changes only the launches that take it."""
        unseeded = values.copy()
        for slot in self._seed_slots:
            unseeded[slot] = 0
        launches = [*(_recent.get((self._token, stream, *unseeded)) or self._prepare_all(objects, unseeded, stream))]
        for number in self._seeded:
            kernel, pack = self._launches[number]
            launches[number] = kernel, kernel.prepare(pack(values), stream)
        return launches

    def _keep(self, prepared: tuple[Any, ...], values: list[Any], stream: int) -> None:
        if len(_recent) >= _MAX_RECENT:
            _recent.clear()
        _recent[(self._token, stream, *values)] = prepared

    def _launch(self, objects: Mapping[str, Any] | None, values: list[Any], stream: int) -> None:
        workspace, zeroed = None, 0
        if self._workspace_bytes:
            workspace, zeroed = self._allocator.workspace(self._workspace_bytes, self._index, stream)
            values += (zeroed, zeroed + self._zeroed_bytes)
        try:
            launches: Sequence[Any]
            if self._seeded:
                launches = self._with_seed(objects, values, stream)
            else:
                launches = _recent.get((self._token, stream, *values)) or self._prepare_all(objects, values, stream)
            if self._clear:
                self._clear(zeroed, stream)
            for kernel, prepared in launches:
                if status := kernel.start(*prepared):
                    kernel.recover(status, prepared)
        finally:
            if type(workspace) is StreamBuffer:
                workspace.release()

    def _launch_with_exchanges(self, objects: dict[str, Any], values: list[Any], stream: int) -> None:
        """Copies NumPy arrays in and out, and orders the launches with libraries whose streams we cannot see."""
        self._check_host_arrays(objects, stream)
        staged: dict[str, Staged] = {}
        try:
            for name, view in self._on_host.items():
                staged[name] = Staged(objects[name], view, self._device, stream)
                values[self._slots[name]] = staged[name].address
                if name not in self._unread:
                    staged[name].upload()
            for name, library in self._hooked.items():
                library.before_launch(objects[name], self._index, stream)
            self._launch(None, values, stream)
            for name in staged.keys() & self._outputs:
                staged[name].download()
        finally:
            for copy in staged.values():
                copy.release()
        if staged:
            self._device.synchronize(stream)
        for library in set(self._hooked.values()):
            library.after_launch(self._index, stream)
        for view in self._allocated:
            objects[view.buffer] = self._library.finished(objects[view.buffer], objects[self._first])

    def _check_host_arrays(self, objects: Mapping[str, Any], stream: int) -> None:
        for name in self._on_host.keys() & self._outputs:
            if not objects[name].flags.writeable:
                raise OperandError(f"{name} is a read-only NumPy array. Pass a writable one, or leave it out.")
        if self._on_host and self._device.is_capturing(stream):
            raise OperandError(
                f"{next(iter(self._on_host))} is a NumPy array, whose copies a CUDA graph cannot capture. Pass a"
                " device tensor."
            )
