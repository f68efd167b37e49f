"""The convolution and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import cutlass_ops as ops
from cutlass_ops.compat.backend.library import TensorDescription
from cutlass_ops.compat.backend.operation import Operation, spec_of
from cutlass_ops.compat.backend.settings import Arguments, Call
from cutlass_ops.compat.enums import ConvKind, IteratorAlgorithm, LayoutType, SplitKMode, member
from cutlass_ops.compat.op.op import OperationBase
from cutlass_ops.compat.shape import Conv2DProblemSize
from cutlass_ops.compat.tensors import is_torch

_TYPICAL_IMAGE, _TYPICAL_FILTER = (32, 128, 32, 32), (128, 128, 3, 3)


def read_split(split_k: Any) -> tuple[str, int] | None:
    """One slice is this interface's default and no request, so it leaves the choice to the plan."""
    if not isinstance(split_k, tuple | list) or len(split_k) != 2 or not isinstance(split_k[1], Integral):
        raise ops.OperandError(f'split_k is {split_k!r}. Use ("serial", n) or ("parallel", n).')
    mode = member(SplitKMode, split_k[0], "split_k's mode").name.lower()
    return None if split_k[1] == 1 else (mode, int(split_k[1]))


def _with_axes_of(first: Any, tensor: Any) -> Any:
    """PyTorch names the axes NCHW, and the other libraries NHWC."""
    if tensor is None or tensor.ndim != 4 or is_torch(tensor) == is_torch(first):
        return tensor
    return tensor.permute(0, 2, 3, 1) if is_torch(tensor) else tensor.transpose(0, 3, 1, 2)


class Conv2d(OperationBase):
    """`D = activation(alpha * conv(A, B) + beta * C)`, where `kind` is "fprop", "dgrad" or "wgrad".

    NumPy and CuPy arrays are NHWC, with KRSC weights. PyTorch tensors have their usual NCHW shapes, and are
    read in place if they are channels-last.
    """

    def __init__(
        self,
        kind: Any = "fprop",
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        alpha: Any = 1.0,
        beta: Any = 0.0,
        element: Any = None,
        element_A: Any = None,
        element_B: Any = None,
        element_C: Any = None,
        element_D: Any = None,
        element_accumulator: Any = None,
        cc: int | None = None,
        kernel_cc: int | None = None,
    ) -> None:
        self.conv_kind = member(ConvKind, kind, "kind")
        self._iterator_algorithm: Any = None
        self._swizzling_stride = 1
        name, layouts = self.conv_kind.name.lower(), [LayoutType.TensorNHWC] * 3
        elements = (element_A, element_B, element_C, element_D)
        super().__init__(
            name, (A, B, C, D), elements, element, layouts, element_accumulator, (alpha, beta), cc, kernel_cc
        )

    @property
    def iterator_algorithm(self) -> Any:
        """Setting one selects the CUTLASS 2.x kernels, which then take the fastest iterators that fit."""
        return self._iterator_algorithm

    @iterator_algorithm.setter
    def iterator_algorithm(self, given: Any) -> None:
        algorithm = None if given is None else member(IteratorAlgorithm, given, "iterator_algorithm")
        if algorithm is not None and "Channels" in algorithm.name and self.conv_kind != ConvKind.Fprop:
            raise ops.UnsupportedError(f'{algorithm} exists only for fprop. Use "analytic" or "optimized".')
        self._iterator_algorithm = algorithm

    @property
    def swizzling_stride(self) -> int:
        """Only kept: the kernel orders its own tiles."""
        return self._swizzling_stride

    @swizzling_stride.setter
    def swizzling_stride(self, stride: int) -> None:
        if stride not in (1, 2, 4, 8):
            raise ops.OperandError(f"swizzling_stride is {stride!r}. Use 1, 2, 4 or 8.")
        self._swizzling_stride = stride

    def run(
        self,
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        stride: Any = (1, 1),
        padding: Any = (0, 0),
        dilation: Any = (1, 1),
        alpha: Any = None,
        beta: Any = None,
        split_k: Any = ("serial", 1),
        sync: bool = True,
        print_module: bool = False,
        stream: Any = None,
    ) -> Arguments:
        """What is left out comes from the constructor. Stride, padding and dilation are the forward call's."""
        tensors = {name: self._operand(name, given) for name, given in zip("ABCD", (A, B, C, D), strict=True)}
        first = tensors["A"]
        arguments = {name: _with_axes_of(first, tensor) for name, tensor in tensors.items()}
        arguments |= {"stride": stride, "padding": padding, "dilation": dilation, **self._factors(alpha, beta)}
        data_format = "NCHW" if is_torch(first) else "NHWC"
        settings = replace(self._run_settings(), split_k=read_split(split_k), data_format=data_format)
        return Arguments(Call(settings, arguments), stream, sync, print_module)

    def construct(
        self,
        tile_description: Any = None,
        alignment_A: int | None = None,
        alignment_B: int | None = None,
        alignment_C: int | None = None,
        iterator_algorithm: Any = None,
        stride_support: Any = None,
        swizzling_functor: Any = None,
        epilogue_functor: Any = None,
    ) -> Operation:
        """Every kernel takes any stride, so `stride_support` changes nothing. The other arguments stay set."""
        if epilogue_functor is not None:
            raise ops.UnsupportedError("There are no epilogue functors to pass. Set the plan's `activation`.")
        if iterator_algorithm is not None:
            self.iterator_algorithm = iterator_algorithm
        if swizzling_functor is not None:
            self.swizzling_functor = swizzling_functor
        return super().construct(tile_description, alignment_A, alignment_B, alignment_C)

    def compile(self, *args: Any, print_module: bool = False, **kwargs: Any) -> Operation:
        """Takes the arguments of `construct`, and then `print_module`."""
        built = self.construct(*args[:8], **kwargs)
        alignments = built.A.alignment, built.B.alignment, built.C.alignment
        return super().compile(None, *alignments, print_module or any(args[8:]))

    @staticmethod
    def output_size(
        input_size: Sequence[int],
        weight_size: Sequence[int],
        padding: Sequence[int],
        stride: Sequence[int],
        dilation: Sequence[int],
    ) -> tuple[int, int, int, int]:
        """NPQK, from NHWC and KRSC."""
        sizes: list[Any] = [*input_size, *weight_size, *padding, *stride, *dilation]
        if [len(given) for given in (input_size, weight_size, padding, stride, dilation)] != [4, 4, 2, 2, 2]:
            raise ops.OperandError("`output_size` takes two shapes of four sizes, and then three pairs.")
        problem = Conv2DProblemSize(*sizes)
        return problem.N, problem.P, problem.Q, problem.K

    def _keeps_to_2x(self) -> bool:
        return super()._keeps_to_2x() or self._iterator_algorithm is not None

    def _typical_operands(self, a: TensorDescription, b: TensorDescription, c: TensorDescription) -> dict[str, Any]:
        is_wgrad = self.conv_kind == ConvKind.Wgrad
        second, result = (_TYPICAL_IMAGE, _TYPICAL_FILTER) if is_wgrad else (_TYPICAL_FILTER, _TYPICAL_IMAGE)
        return {"A": spec_of(a, _TYPICAL_IMAGE), "B": spec_of(b, second), "C": spec_of(c, result), "padding": 1}


class _NamedConv2d(Conv2d):
    """A convolution of one kind, whose keywords call A, B and D by their roles."""

    _KIND: str
    _ROLES: dict[str, str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self._KIND, *args, **self._by_letter(kwargs))

    def run(self, *args: Any, **kwargs: Any) -> Arguments:
        """After the four tensors come stride, padding, dilation, alpha and beta; or alpha and beta may go first."""
        if len(args) > 4 and not isinstance(args[4], tuple | list):
            names = ("alpha", "beta", "stride", "padding", "dilation", "split_k", "sync", "print_module", "stream")
            args, kwargs = args[:4], dict(zip(names, args[4:], strict=False), **kwargs)
        return super().run(*args, **self._by_letter(kwargs))

    def _by_letter(self, keywords: dict[str, Any]) -> dict[str, Any]:
        letters = self._ROLES | {f"element_{role}": f"element_{letter}" for role, letter in self._ROLES.items()}
        return {letters.get(name, name): value for name, value in keywords.items()}


class Conv2dFprop(_NamedConv2d):
    """The tensors are `input`, `weight`, `C` and `output`, with types such as `element_input`."""

    _KIND, _ROLES = "fprop", {"input": "A", "weight": "B", "output": "D"}


class Conv2dDgrad(_NamedConv2d):
    """The tensors are `grad_output`, `weight`, `C` and `grad_input`, with types such as `element_weight`."""

    _KIND, _ROLES = "dgrad", {"grad_output": "A", "weight": "B", "grad_input": "D"}


class Conv2dWgrad(_NamedConv2d):
    """The tensors are `grad_output`, `input`, `C` and `grad_weight`, with types such as `element_input`."""

    _KIND, _ROLES = "wgrad", {"grad_output": "A", "input": "B", "grad_weight": "D"}
