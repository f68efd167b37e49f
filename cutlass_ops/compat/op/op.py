"""What the plans share: their constructors' declarations, their settable properties, `construct` and `compile`."""

from __future__ import annotations

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import cutlass_ops as ops
from cutlass_ops.arguments.dtypes import F32, F64, I32, DType, as_dtype
from cutlass_ops.compat import swizzle
from cutlass_ops.compat.backend.library import TensorDescription, TileDescription, as_tile, candidate_tiles, describe
from cutlass_ops.compat.backend.operation import Operation, main_kernel
from cutlass_ops.compat.backend.settings import Call, Settings, arch_of
from cutlass_ops.compat.backend.utils.device import device_cc
from cutlass_ops.compat.enums import (
    DataType,
    LayoutType,
    MathInstruction,
    MathOperation,
    OpcodeClass,
    SharedMemPerCC,
    SwizzlingFunctor,
    TileSchedulerType,
    data_type,
    member,
)
from cutlass_ops.compat.epilogue.evt_ops import get_activations, read_activation
from cutlass_ops.compat.tensors import as_scalar, as_tensor, layout_of

_BEFORE_AMPERE = (50, 60, 61, 70, 72, 75)

_logger = logging.getLogger(__name__)


def read_capability(value: Any, name: str) -> int:
    if isinstance(value, int):
        with contextlib.suppress(ops.UnsupportedError, ops.OperandError):
            ops.Gemm(arch=None if value in _BEFORE_AMPERE else f"sm_{value}")
            return value
    raise ops.OperandError(f"{name} is {value!r}. Use a compute capability such as 80 or 90, or leave it out.")


def _refuse_both(keyword: str, name: str, tensor: Any, own: Any) -> None:
    if tensor is not None and own is not None:
        raise ops.OperandError(f"Both the tensor {name} and {keyword}_{name} were given. Leave one of them out.")


def read_element(name: str, tensor: Any, own: Any, generic: Any) -> DType | None:
    """None for a void C."""
    _refuse_both("element", name, tensor, own)
    given = as_tensor(tensor, name).dtype if tensor is not None else generic if own is None else own
    if given is None:
        raise ops.OperandError(f"The type of {name} is unknown. Pass `element`, `element_{name}` or the tensor {name}.")
    return None if name == "C" and given is DataType.void else as_dtype(given, f"element_{name}")


def read_layout(name: str, tensor: Any, own: Any, generic: Any) -> Any:
    _refuse_both("layout", name, tensor, own)
    if tensor is not None:
        return LayoutType.ColumnMajor if layout_of(as_tensor(tensor, name)).is_column_major else LayoutType.RowMajor
    given = generic if own is None else own
    if given not in (None, LayoutType.RowMajor, LayoutType.ColumnMajor):
        raise ops.OperandError(f"The layout of {name} is {given!r}. Use LayoutType.RowMajor or LayoutType.ColumnMajor.")
    return given or LayoutType.RowMajor


def read_alignment(name: str, given: Any, dtype: DType) -> int:
    """In elements. The default is the 16 bytes of the widest load."""
    allowed = [count for count in (1, 2, 4, 8, 16) if count * dtype.bytes <= 16]
    if given is not None and given not in allowed:
        raise ops.OperandError(f"alignment_{name} is {given!r}, but for {dtype} must be among {allowed}.")
    return allowed[-1] if given is None else int(given)


class OperationBase(ABC):
    possible_op_classes = frozenset({OpcodeClass.TensorOp, OpcodeClass.Simt})

    def __init__(
        self,
        kind: str,
        tensors: Sequence[Any],
        elements: Sequence[Any],
        element: Any,
        layouts: Sequence[Any],
        accumulator: Any,
        factors: tuple[Any, Any],
        cc: int | None,
        kernel_cc: int | None,
    ) -> None:
        """`tensors` and `elements` are those of A, B, C and D, and `layouts` those of the first three."""
        self.A, self.B, self.C, self.D = tensors
        self.alpha, self.beta = factors
        self.cc = device_cc() if cc is None else read_capability(cc, "cc")
        self.current_cc = self.cc if kernel_cc is None else read_capability(kernel_cc, "kernel_cc")
        if self.current_cc > self.cc:
            raise ops.OperandError(f"kernel_cc is {kernel_cc}, but cc is {self.cc}, which cannot run such kernels.")
        a, b, c, d = (read_element(*given, element) for given in zip("ABCD", tensors, elements, strict=True))
        assert a and b and d
        self._types, self._layouts = (a, b, c or d), tuple(layouts)
        summed = None if accumulator is None else as_dtype(accumulator, "element_accumulator").name
        arch = None if cc is None else arch_of(cc)
        self._declared = Settings(kind, a.name, b.name, c.name if c else None, d.name, summed, arch)

        # The tensor cores would round f32 to tf32, which has to be asked for.
        self._opclass = OpcodeClass.Simt if a is F32 else OpcodeClass.TensorOp
        self._math_operation: Any = None
        self._swizzling_functor = swizzle.IdentitySwizzle1
        self._tile_description: Any = None
        self._activation = read_activation("identity")
        self._visitor: Any = None
        self._compiled: dict[Settings, Settings] = {}
        """For the settings that `compile` saw, those that select the kernel that it built."""
        self._typical_call().lower()  # Refuses types that no kernel multiplies.

    @abstractmethod
    def _typical_operands(self, a: TensorDescription, b: TensorDescription, c: TensorDescription) -> dict[str, Any]:
        """The arguments of a large problem, without D."""

    @property
    def activation(self) -> Any:
        """Set it to one of `activations()` or its name, or to `("leaky_relu", slope)`. It replaces any visitor."""
        return self._activation[0]

    @activation.setter
    def activation(self, given: Any) -> None:
        self._activation, self._visitor = read_activation(given), None

    def activations(self) -> list[Callable[..., Any]]:
        return get_activations()

    @property
    def epilogue_visitor(self) -> Any:
        """What `epilogue.trace` returned. It is the whole formula, so it replaces alpha, beta and the activation."""
        return self._visitor

    @epilogue_visitor.setter
    def epilogue_visitor(self, visitor: Any) -> None:
        if visitor is not None:
            self._check_visitor(visitor)
        self._activation, self._visitor = read_activation("identity"), visitor

    def _check_visitor(self, visitor: Any) -> None:
        raise ops.UnsupportedError(
            f"{type(self).__name__}.run takes no `visitor_args`. Give the function to `cutlass_ops.Conv2d` or"
            " `cutlass_ops.GroupedGemm` as `epilogue=`."
        )

    @property
    def opclass(self) -> Any:
        """For f32, TensorOp rounds to tf32 and Simt is exact. Simt also keeps to CUTLASS 2.x kernels."""
        return self._opclass

    @opclass.setter
    def opclass(self, given: Any) -> None:
        if (opclass := member(OpcodeClass, given, "opclass")) not in self.possible_op_classes:
            raise ops.UnsupportedError(f"opclass is {opclass}. Use OpcodeClass.TensorOp or OpcodeClass.Simt.")
        self._opclass = opclass

    @property
    def math_operation(self) -> Any:
        return self._math_operation

    @math_operation.setter
    def math_operation(self, given: Any) -> None:
        operation = None if given is None else member(MathOperation, given, "math_operation")
        if operation is not None and ("popc" in operation.name or "complex" in operation.name):
            raise ops.UnsupportedError(f"math_operation is {operation}, but there are no binary or complex kernels.")
        self._math_operation = operation

    @property
    def swizzling_functor(self) -> Any:
        return self._swizzling_functor

    @swizzling_functor.setter
    def swizzling_functor(self, given: Any) -> None:
        functor = member(SwizzlingFunctor, given, "swizzling_functor")
        if functor == swizzle.ThreadblockSwizzleStreamK and self._declared.kind != "gemm":
            raise ops.UnsupportedError(f"{type(self).__name__} has no stream-K kernel. Leave the swizzle as it is.")
        self._swizzling_functor = functor

    def swizzling_functors(self) -> list[Any]:
        return swizzle.get_swizzling_functors()

    @property
    def tile_description(self) -> Any:
        """None while each call chooses its own. Set it to one of `tile_descriptions()`, or to a dict of changes."""
        return self._tile_description

    @tile_description.setter
    def tile_description(self, td: Any) -> None:
        if isinstance(td, Mapping):
            current = self._tile_description
            if not isinstance(current, TileDescription):
                # What the dict leaves out stays open, because the usual values may not suit its shape.
                usual = self._tile_of(self._typical_call().lower())
                current = self._describe(ops.Tile(usual.m, usual.n, usual.k) if current is None else as_tile(current))
            td = current.clone_and_update(td)
        if td is not None:
            self._check_tile(as_tile(td))
        self._tile_description = td

    def _check_tile(self, tile: ops.Tile) -> None:
        """Refuses what the GPU cannot do. A tile that only these kernels lack is replaced when it is used."""
        if self.current_cc < 90 and (tile.cluster != (1, 1) or tile.schedule):
            raise ops.UnsupportedError(f"Clusters and schedules need cc 90, but the plan's is {self.current_cc}.")
        if tile.cluster[0] * tile.cluster[1] > 8 or tile.stages == 1:
            raise ops.UnsupportedError(f"{tile} needs at least 2 stages, and at most 8 blocks in a cluster.")
        need = (tile.stages or 2) * tile.k * (tile.m * self._types[0].bytes + tile.n * self._types[1].bytes)
        if need > (have := SharedMemPerCC.get(self.cc, 99) * 1024):
            raise ops.UnsupportedError(
                f"{tile.stages or 2} stages of {tile.label} need {need} B of shared memory, but cc {self.cc} has"
                f" {have}. Use fewer stages or a smaller tile."
            )

    def tile_descriptions(self) -> list[TileDescription]:
        """Those that can be built for aligned operands, as the plan is set now. The usual one comes first."""
        call = self._typical_call().changed(tile=None)
        tiles = [self._tile_of(call.lower())]
        for tile in candidate_tiles(tiles[0]):
            with contextlib.suppress(ops.UnsupportedError):
                tiles.append(self._tile_of(call.changed(tile=tile).lower_exactly()))
        return [self._describe(tile) for tile in dict.fromkeys(tiles)]

    def construct(
        self,
        tile_description: Any = None,
        alignment_A: int | None = None,
        alignment_B: int | None = None,
        alignment_C: int | None = None,
    ) -> Operation:
        """The kernel for a large problem with these alignments, not yet compiled. A given tile stays set."""
        tensors = self._tensor_descriptions((alignment_A, alignment_B, alignment_C))
        if tile_description is not None:
            self.tile_description = tile_description
        call = self._typical_call(tensors)
        program = call.lower()
        return Operation(call.settings, program, self.current_cc, self._describe(self._tile_of(program)), *tensors)

    def compile(
        self,
        tile_description: Any = None,
        alignment_A: int | None = None,
        alignment_B: int | None = None,
        alignment_C: int | None = None,
        print_module: bool = False,
    ) -> Operation:
        """Builds the kernel of `construct`, with no need for a GPU. Later calls keep to its tile."""
        operation = OperationBase.construct(self, tile_description, alignment_A, alignment_B, alignment_C)
        settings = self._settings()
        is_requested = settings.tile is not None
        tile = settings.tile or self._tile_of(operation.program)
        scheduler = "data_parallel" if settings.scheduler == "auto" and settings.kind == "gemm" else settings.scheduler
        fixed = {"tile": tile, "is_tile_requested": is_requested, "scheduler": scheduler}
        program = self._typical_call((operation.A, operation.B, operation.C)).changed(**fixed).lower()
        if print_module:
            print(program.source)
        _logger.info("Compiling %s", program)
        self.operation = replace(operation, program=program.compile())
        self._compiled[settings] = replace(settings, tile=tile, is_tile_requested=is_requested, scheduler=scheduler)
        return self.operation

    def _keeps_to_2x(self) -> bool:
        return self.current_cc < 90 or self._opclass == OpcodeClass.Simt

    def _settings(self) -> Settings:
        td, operation = self._tile_description, self._math_operation
        is_streamed = self._swizzling_functor == swizzle.ThreadblockSwizzleStreamK or (
            self._declared.kind == "gemm" and getattr(td, "tile_scheduler", None) == TileSchedulerType.StreamK
        )
        return replace(
            self._declared,
            api=2 if self._keeps_to_2x() else None,
            allow_tf32=self._opclass == OpcodeClass.TensorOp and operation != MathOperation.multiply_add_fast_f32,
            fast_accum=operation == MathOperation.multiply_add_fast_accum,
            activation=self._activation[1],
            tile=None if td is None else as_tile(td),
            scheduler="stream_k" if is_streamed else "auto",
        )

    def _run_settings(self) -> Settings:
        settings = self._settings()
        return self._compiled.get(settings, settings)

    def _tensor_descriptions(self, alignments: Sequence[Any] = (None, None, None)) -> list[TensorDescription]:
        return [
            TensorDescription(data_type(dtype), layout, read_alignment(name, alignment, dtype))
            for name, dtype, layout, alignment in zip("ABC", self._types, self._layouts, alignments, strict=True)
        ]

    def _typical_call(self, tensors: Sequence[TensorDescription] | None = None) -> Call:
        arguments = self._typical_operands(*(tensors or self._tensor_descriptions()))
        c, element = arguments.pop("C"), self._declared.element_D

        def as_output(spec: ops.TensorSpec) -> ops.TensorSpec:
            return ops.TensorSpec(spec.shape, element, spec.strides, max(spec.alignment, as_dtype(element).bytes))

        arguments["D"] = list(map(as_output, c)) if isinstance(c, list) else as_output(c)
        if self._declared.element_C is not None:
            arguments |= {"C": c, "beta": 1.0}
        return Call(self._settings(), arguments | {"alpha": 1.0})

    @staticmethod
    def _tile_of(program: ops.Program) -> ops.Tile:
        tile = main_kernel(program).tile
        assert tile is not None
        return tile

    def _describe(self, tile: ops.Tile) -> TileDescription:
        a, b, _ = self._types
        default = F64 if a is F64 else I32 if a.kind == b.kind == "int" else F32
        types = map(data_type, (a, b, as_dtype(self._declared.element_accumulator or default)))
        rows, columns = (64, tile.n) if tile.schedule else (8, 8) if a is F64 else (16, 8)
        is_scalar = a is F32 and not self._settings().allow_tf32
        shape = [1, 1, 1] if is_scalar else [rows, columns, 32 // max(a.bytes, b.bytes)]
        operation = self._math_operation or MathOperation.multiply_add
        return describe(tile, MathInstruction(shape, *types, self._opclass, operation))

    def _operand(self, name: str, given: Any) -> Any:
        """The constructor's tensor stands in for one that `run` did not get. Only C may be missing."""
        tensor = getattr(self, name) if given is None else given
        if name == "C" and tensor is not None and self._declared.element_C is None:
            raise ops.OperandError("C was passed, but element_C is void. Pass None.")
        return None if name == "C" and tensor is None else as_tensor(tensor, name)

    def _factors(self, alpha: Any, beta: Any) -> dict[str, Any]:
        given = {"alpha": self.alpha if alpha is None else alpha, "beta": self.beta if beta is None else beta}
        return {name: as_scalar(value, name) for name, value in given.items()}
