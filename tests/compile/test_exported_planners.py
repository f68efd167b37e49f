"""An export's C++ hands its kernels the bytes that `run` does. The kernels themselves are stood in for."""

import ctypes
from ctypes import CFUNCTYPE, c_char_p, c_int, c_uint, c_void_p
from pathlib import Path

import pytest
import torch

import cutlass_ops as ops
from cutlass_ops import epilogues
from cutlass_ops.arguments.expressions import MATH_FUNCTIONS
from cutlass_ops.arguments.mirror import ctype_of, placed_fields
from cutlass_ops.compiler.toolchain import library_headers
from cutlass_ops.emitter.kernels import BLOCKS, CLUSTER_PARTS, DirectKernel
from cutlass_ops.export.exporting import describe
from cutlass_ops.families.schedule import SCRATCH, ZEROED
from tests import building, stand_in
from tests.building import Exported, as_members, run, with_outputs
from tests.exports import CASES, KEPT_FROM_THE_EXAMPLE, larger_sizes, on_host
from tests.stand_in import WORKSPACE, EntryPoints

RUNTIME, STREAM = Path(__file__).parents[1] / "data" / "recording_runtime.hpp", 5


class Recorded(Exported):
    def __init__(self, folder, name, program):
        program.export(folder, name)
        self.kernels, self.launches, self.driver = describe(program._spec, name)[0].kernels, [], EntryPoints()
        sizes = [ctypes.sizeof(ctype_of(kernel.mirror())) for kernel in self.kernels]
        kernels = "".join(f"RECORDED_KERNEL({number}, {size})\n" for number, size in enumerate(sizes))
        (folder / "build").mkdir()
        (source := folder / "all.cpp").write_text(f'#include "{RUNTIME}"\n{kernels}#include "{name}.cpp"\n')
        includes = [f"-I{each}" for each in (folder / "include", folder / "src", *library_headers().directories[2:])]
        flags = ("-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-Wl,--no-undefined", "-Wall", "-Werror")
        run("g++", *flags, *includes, source, "-o", folder / "build" / f"lib{name}.so")
        super().__init__(folder, name)

        def note(number, arguments, *grid):
            self.launches.append((self.kernels[number], ctypes.string_at(arguments, sizes[number]), *grid))

        self._callbacks = {
            "entry_point": CFUNCTYPE(c_void_p, c_char_p)(lambda name: self.driver.address(name.decode())),
            "on_launch": CFUNCTYPE(None, c_int, c_void_p, c_uint, c_uint)(note),
        }
        for name, callback in self._callbacks.items():
            c_void_p.in_dll(self._library, name).value = ctypes.cast(callback, c_void_p).value

    def status(self, members, workspace=WORKSPACE, **changes):
        self.launches.clear(), self.driver.taken()
        return self.run(self.planned(members)[0], members | changes, workspace, STREAM)


def without_heuristics(kernel, arguments):
    arguments = bytearray(arguments)
    for at, field in placed_fields(kernel.mirror()):
        if field.source in KEPT_FROM_THE_EXAMPLE:
            field.ctype.from_buffer(arguments, at).value = 0
    return arguments.hex(" ", 4)


def assert_launches_as_run_does(library, schedule, objects):
    values = {label: item.data_ptr() if torch.is_tensor(item) else item for label, item in objects.items()}
    zeroed = sum(size for _, address, size, _ in library.driver.taken("fill") if address == WORKSPACE)
    assert schedule.workspace[ZEROED] <= zeroed
    assert zeroed + schedule.workspace[SCRATCH] <= library.planned(as_members(objects))[1]
    values |= {ZEROED: WORKSPACE, SCRATCH: WORKSPACE + zeroed}
    for (kernel, arguments, blocks, parts), launch in zip(library.launches, schedule.launches, strict=True):
        with stand_in.installed():
            expected = stand_in.packed(launch, values)
        assert kernel == launch.kernel
        assert not isinstance(kernel, DirectKernel) or blocks == launch.arguments.settings[BLOCKS]
        assert parts == launch.arguments.settings.get(CLUSTER_PARTS, 1)
        assert without_heuristics(kernel, arguments) == without_heuristics(kernel, expected), kernel.name


@pytest.mark.parametrize("case", CASES)
def test_every_size_is_taken_and_packed_as_in_run(tmp_path, case):
    plan, make, (first, *others) = CASES[case]
    library = Recorded(tmp_path, case, plan.lower(**make(on_host, *first)))
    for sizes in (first, larger_sizes(case), *others):
        objects, outputs = with_outputs(plan, operands := make(on_host, *sizes), "cpu")
        assert library.status(as_members(objects)) == building.SUCCESS, (sizes, library.text("last_error"))
        assert library.launches or not any(output.numel() for output in outputs), sizes
        if sizes not in others:  # For those, `run` may choose other kernels.
            assert_launches_as_run_does(library, plan.lower(**operands)._spec.schedule(), objects)


def test_a_bad_pointer_is_a_status_and_launches_nothing(tmp_path):
    plan, make, (sizes, *_) = CASES["gemm_3x"]
    library, given = Recorded(tmp_path, "stock", plan.lower(**make(on_host, *sizes))), make(on_host, 64, 32, 32)
    for members, changes, status in [
        (given, {"A": given["A"].data_ptr() + 2}, building.MISALIGNED),
        (given, {"B": None}, building.NULL_ARGUMENT),
        (given, {"A": given["D"]}, building.OVERLAP),
        (given, {"C": given["D"]}, building.OVERLAP),
        (make(on_host, 16, 8, 0), {"workspace": None}, building.NULL_ARGUMENT),
        (make(on_host, 16, 8, 0), {"workspace": WORKSPACE + 16}, building.MISALIGNED),
    ]:
        assert library.status(members, **changes) == status
        assert not library.launches and not library.driver.taken("fill")
    assert library.status(given, C=None, beta=0.0) == library.status(given | {"C": given["D"]}) == building.SUCCESS


def test_numbers_are_worked_out_as_in_python_or_refused(tmp_path):
    plan, make, (sizes, *_) = CASES["numbers"]
    library = Recorded(tmp_path, "numbers", plan.lower(**make(on_host, *sizes)))
    given = make(on_host, 8, 16) | {"beta": 1e-3, "bits": 40}
    objects, _ = with_outputs(plan, given, "cpu")
    assert library.status(as_members(objects)) == building.SUCCESS
    assert_launches_as_run_does(library, plan.lower(**given)._spec.schedule(), objects)
    for changes, reason in (({"beta": -1.0}, "beta > 0"), ({"bits": -1}, "bits < 0"), ({"bits": 63}, "has no value")):
        assert library.status(as_members(objects), **changes) == building.UNSUPPORTED_NUMBER
        assert reason in library.text("last_error") and not library.launches


def test_every_operator_on_numbers_gives_pythons_result(tmp_path):
    def function(x, s, n):
        floats = [s + n, s - 1, s * n, n / s, s // 0.3, s % -0.7, abs(-s) ** 0.3, n**2 / 3, -(n // 2) / (n % -5 - 1)]
        floats += [getattr(epilogues, name)(abs(s)) for name in MATH_FUNCTIONS]
        floats += [
            epilogues.maximum(s, 0.5),
            epilogues.minimum(s, n),
            (s < n) + (s <= 1) * (s >= 0) - (s != 2) * (s == n),
        ]
        whole = [(n & 6 | 9) ^ ~n, (n << 3) + (n >> 1), n**3 // -7, n % 4]
        return sum(x * each for each in floats) + sum(x.long() * each for each in whole) + x.long().fill_(s)

    plan, given = ops.Elementwise(function), {"x": on_host(8, dtype=torch.float64), "s": 2.5, "n": 7}
    library = Recorded(tmp_path, "operators", plan.lower(**given))
    for given["s"], given["n"] in ((2.5, 7), (-0.125, -13), (0.7, 100_003)):
        objects, _ = with_outputs(plan, given, "cpu")
        assert library.status(as_members(objects)) == building.SUCCESS, library.text("last_error")
        assert_launches_as_run_does(library, plan.lower(**given)._spec.schedule(), objects)
