"""Exports build unedited. Without a GPU they still check shapes, and say that there is no device."""

import ctypes
import subprocess
import sys

import pytest
import torch

from tests import building, machine
from tests.building import Exported, build, cutlass_dir, needs_nvcc, run
from tests.exports import CASES, SCHEDULES_AND_LOADS, export, on_host

READY = building.SUCCESS if machine.has_gpu() else building.NO_DEVICE


@pytest.mark.parametrize("case", ["sums", "lists", "offsets"])
def test_the_header_is_plain_c(tmp_path, case):
    export(case, tmp_path)
    includes = "".join(f"#include <{name}.h>\n" for name in ("complex", "errno", "math", "stdio"))
    (tmp_path / "use.c").write_text(f'{includes}#include "{case}.h"\n{case}_operands operands;\n')
    run(
        "gcc",
        "-std=c99",
        "-pedantic",
        "-Wall",
        "-Werror",
        "-fsyntax-only",
        "-I",
        tmp_path / "include",
        tmp_path / "use.c",
    )


@needs_nvcc
def test_a_moved_hopper_export_builds_and_checks_shapes(tmp_path):
    folder = export("gemm_3x", tmp_path / "first").rename(tmp_path / "moved, with spaces")
    built = build(folder)
    assert ("Passed" if machine.has_gpu() else "Skipped") in run("ctest", "--test-dir", built)
    symbols = run("nm", "-D", "--defined-only", "-C", built / "libgemm_3x.so")
    assert "gemm_3x_create" in symbols and all(" T gemm_3x_" in line for line in symbols.splitlines())

    library, operands = Exported(folder, "gemm_3x"), CASES["gemm_3x"][1]
    for sizes in CASES["gemm_3x"][2]:
        assert library.create(operands(on_host, *sizes))[0] == READY, library.text("last_error")
    given = operands(on_host, 64, 32, 16)
    assert library.create(given | {"A": given["A"][:, :12], "B": given["B"][:12]})[0] == READY
    for changes, status, reason in [
        ({"B": on_host(32, 24).T}, building.SHAPE, "A.shape[1] == B.shape[0]"),
        (operands(on_host, 64, 32, 12), building.STRIDES, "strides[0] % 8 == 0"),
        ({"A": on_host(16, 64).T}, building.STRIDES, "A.strides[1] == 1"),
        ({"A": on_host(64, 20)[:, :16]}, building.STRIDES, "A.strides[0] % 8 == 0"),
        ({"D": on_host(1, 32).expand(64, 32)}, building.STRIDES, "D.strides[0]"),
        ({"A": torch.empty(2**40, 2**20, device="meta")}, building.SHAPE, "A has a negative or an enormous extent"),
    ]:
        found, descriptor = library.create(given | changes)
        assert (found, descriptor.value) == (status, None)
        assert reason in library.text("last_error")
    assert library.text("status_string", building.MISALIGNED) == "a pointer is misaligned"
    assert library.text("status_string", 99) == "unknown status"
    assert library.call("create", ctypes.byref(ctypes.c_void_p()), None) == building.NULL_ARGUMENT
    assert library.call("run", None, None, None, None) == building.NULL_ARGUMENT
    assert library.call("destroy", None) == building.SUCCESS


@needs_nvcc
@pytest.mark.parametrize("cases", [SCHEDULES_AND_LOADS[start::3] for start in range(3)], ids=" ".join)
def test_an_export_of_every_schedule_and_kind_of_load_builds(tmp_path, cases):
    """Several in one project, which looks for its compilers only once."""
    lines = ["cmake_minimum_required(VERSION 3.25)", "set(CMAKE_CUDA_ARCHITECTURES 90a)", "project(every CXX CUDA)"]
    lines += [f"add_subdirectory({export(case, tmp_path / case).name})" for case in cases]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    assert {path.parent.name for path in build(tmp_path).glob("*/lib*.so")} == set(cases)


@needs_nvcc
@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_export_builds(tmp_path, case):
    assert ("Passed" if machine.has_gpu() else "Skipped") in run("ctest", "--test-dir", build(export(case, tmp_path)))


@needs_nvcc
def test_two_exports_link_into_one_c_program(tmp_path):
    """One is installed and found as a package. The other is a subdirectory, and finds CUTLASS through Python."""
    run("cmake", "--install", build(export("in_place", tmp_path / "in_place")), "--prefix", tmp_path / "prefix")
    export("reduce", tmp_path / "user" / "reduce")
    (tmp_path / "user" / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(user C)\nfind_package(in_place REQUIRED)\n"
        "add_subdirectory(reduce)\nadd_executable(user main.c)\n"
        "target_link_libraries(user in_place::in_place reduce::reduce)\n"
    )
    (tmp_path / "user" / "main.c").write_text(
        '#include <stdio.h>\n#include "in_place.h"\n#include "reduce.h"\nint main(void) {\n'
        "  in_place_shapes shapes = {.up = {{4, 8}, {8, 1}}, .gate = {{4, 8}, {8, 1}}, .out = {{4, 8}, {8, 1}}};\n"
        "  in_place_descriptor descriptor;\n"
        '  printf("%d %d", in_place_create(&descriptor, &shapes), reduce_create(NULL, NULL));\n}\n'
    )
    options = ("-DCUTLASS_DIR=", f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    assert run(build(tmp_path / "user", *options) / "user") == f"{READY} {building.NULL_ARGUMENT}"


@needs_nvcc
def test_cutlass_is_fetched_only_as_a_last_resort(tmp_path):
    folder, package = export("reduce", tmp_path / "reduce"), tmp_path / "package"
    package.mkdir()
    (package / "NvidiaCutlassConfig.cmake").write_text(
        "add_library(nvidia::cutlass::cutlass INTERFACE IMPORTED)\n"
        f'target_include_directories(nvidia::cutlass::cutlass INTERFACE "{cutlass_dir()}/include")\n'
    )
    # With a source folder given, FetchContent downloads nothing.
    configure = (
        "cmake",
        "-S",
        folder,
        "-B",
        folder / "build",
        f"-DFETCHCONTENT_SOURCE_DIR_CUTLASS_4_2={cutlass_dir()}",
    )
    assert "is downloaded" in run(*configure, "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON")
    assert "is downloaded" not in run(*configure, f"-DNvidiaCutlass_DIR={package}")
    wrong = subprocess.run([*configure, f"-DCUTLASS_DIR={package}"], capture_output=True, text=True)
    assert wrong.returncode and "CUTLASS_DIR is" in wrong.stderr


@needs_nvcc
def test_a_torch_export_installs_and_has_a_fake_kernel(tmp_path, monkeypatch):
    building.install(export("transpose", tmp_path / "project", target="torch"), tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    module = __import__("transpose")
    assert str(torch.ops.transpose.run.default._schema) == "transpose::run(Tensor x) -> Tensor"
    assert module.run(x=torch.empty(8, 24, dtype=torch.float16, device="meta")).shape == (24, 8)
    for x, message in [(on_host(8, 8), "on one GPU"), (on_host(8, 8).float(), "must be torch.float16 with 2")]:
        with pytest.raises(ValueError, match=message):
            module.run(x)
    with pytest.raises(TypeError, match="run takes x"):
        module.run(y=on_host(8, 8))
