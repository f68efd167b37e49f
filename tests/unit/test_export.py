"""What an export plans at other sizes than its example's, and what it writes."""

import ast
import json
import re
import runpy
import weakref

import pytest
import torch

import cutlass_ops as ops
from cutlass_ops import TensorSpec
from cutlass_ops.arguments.expressions import Argument
from cutlass_ops.arguments.mirror import placed_fields
from cutlass_ops.arguments.packing import Fields
from cutlass_ops.arguments.simplifying import substituter
from cutlass_ops.arguments.sources import Computed, Deferred
from cutlass_ops.export.exporting import MANIFEST, describe
from cutlass_ops.export.project import Address, Mapped, member_names
from cutlass_ops.export.variants import DEVICE, SM_COUNT, values_of
from tests.exports import CASES, KEPT_FROM_THE_EXAMPLE, export, larger_sizes, on_host

X, W = TensorSpec((256, 512), "f16"), TensorSpec((512, 384), "f16", (1, 512))


def project_of(program):
    return describe(program._spec, "name")[0]


def planned(project, spec):
    """The first variant that takes the call, and what evaluates its terms."""
    views = spec.operands.views | {view.buffer: view for view in spec.bind().outputs}
    value = substituter({**values_of(views), SM_COUNT: spec.gpu.sm_count, DEVICE: 0})
    return next((each for each in project.variants if all(map(value, each.requirements))), None), value


def assert_plans_as_run_does(project, spec):
    variant, value = planned(project, spec)
    assert variant is not None
    steps, schedule = [step for step in variant.steps if value(step.is_needed)], spec.schedule()
    assert [step.kernel for step in steps] == [launch.kernel for launch in schedule.launches]
    assert all(value(variant.workspace[part]) >= size for part, size in schedule.workspace.items())
    for step, launch in zip(steps, schedule.launches, strict=True):
        mirror, found = launch.kernel.mirror(), {each.at: each.value for each in step.assignments}
        kept = {at for at, field in placed_fields(mirror) if field.source in KEPT_FROM_THE_EXAMPLE}
        for at, _, expected in Fields(mirror).entries(launch.arguments):
            if isinstance(each := found.get(at, 0), Address):
                assert expected in (
                    Deferred(each.buffer, value(each.offset)),
                    0,
                )  # `run` gives empty memory no address.
            elif isinstance(each, Mapped):
                sizes = tuple(tuple(map(value, sizes)) for sizes in each.sizes)
                address = Deferred(each.address.buffer, value(each.address.offset))
                assert expected.is_unused or (expected.address, *expected[2:-1]) == (address, *sizes)
                assert each.swizzle == expected.swizzle
            elif isinstance(each, Argument):
                assert expected in (Deferred(each.name), True)
            elif isinstance(each, Computed):  # tests/compile runs its C++.
                assert isinstance(expected, Computed | float)
            elif at not in kept:
                assert value(each) == expected, (launch.kernel.name, at)


@pytest.mark.parametrize("case", CASES)
def test_other_sizes_get_the_arguments_that_run_gives_them(case):
    plan, operands, (first, *_) = CASES[case]
    project = project_of(plan.lower(**operands(on_host, *first)))
    for sizes in (first, larger_sizes(case)):
        assert_plans_as_run_does(project, plan.lower(**operands(on_host, *sizes))._spec)


@pytest.mark.parametrize("options", [{"scheduler": "stream_k"}, {"split_k": 5}])
@pytest.mark.parametrize("sizes", [(8, 128, 64), (1000, 2176, 1040), (1408, 1536, 4096), (3000, 4096, 2048)])
def test_a_stream_k_export_divides_each_product_anew(options, sizes):
    plan, (m, n, k) = ops.Gemm(api=3, **options), sizes
    other = plan.lower(TensorSpec((m, k), "f16"), TensorSpec((k, n), "f16", (1, k)))
    assert_plans_as_run_does(project_of(plan.lower(X, W)), other._spec)


def test_a_dynamic_size_brings_the_kernels_that_run_would_choose():
    plan, weight = ops.Gemm(), TensorSpec((4096, 4096), "bf16", (1, 4096))
    project = project_of(plan.lower(TensorSpec(("M", 4096), "bf16"), weight))
    assert len(project.kernels) > 2
    for rows in (16, 128, 1024, 8192):
        spec = plan.lower(TensorSpec((rows, 4096), "bf16"), weight)._spec
        assert planned(project, spec)[0].steps[0].kernel == spec.schedule().launches[0].kernel


@pytest.mark.parametrize(
    "other",
    [
        (TensorSpec((256, 516), "f16"), TensorSpec((516, 384), "f16", (1, 516))),
        (TensorSpec((256, 512), "f16", (1, 256)), W),
        (TensorSpec((256, 512), "f16", (516, 1)), W),
        (TensorSpec((256, 512), "f16", (0, 1)), W),
    ],
)
def test_another_layout_or_alignment_meets_no_variant(other):
    assert planned(project_of(ops.Gemm().lower(X, W)), ops.Gemm().lower(*other)._spec)[0] is None


def test_a_size_that_the_function_forced_stays_fixed():
    plan = ops.Gemm(epilogue=lambda accum: accum / int(accum.shape[-1]))
    project = project_of(plan.lower(X, W))
    assert planned(project, plan.lower(TensorSpec((8, 512), "f16"), W)._spec)[0] is not None
    assert planned(project, plan.lower(X, TensorSpec((512, 64), "f16", (1, 512)))._spec)[0] is None


def test_what_may_be_one_tensor_does_not_depend_on_the_examples_strides():
    def pairs(function, x, out):
        return project_of(ops.Elementwise(function).lower(x=x, out=out)).in_place

    padded, stepped = TensorSpec((64, 64), "f16", (72, 1)), TensorSpec((64, 64), "f16", (128, 2))
    assert pairs(lambda x: x * 2, TensorSpec((64, 64), "f16"), padded) == [("out", "x")]
    assert pairs(lambda x: x.T * 2, TensorSpec((64, 64), "f16", (2, 128)), stepped) == []


def test_a_program_keeps_no_tensor_alive():
    x = torch.zeros(8, 8)
    program, alive = ops.Gemm().lower(x, x), weakref.ref(x)
    del x
    assert alive() is None and program.kernels


@pytest.mark.parametrize("name", ["router.scale", "D.scale"])
def test_a_package_takes_an_output_that_is_named_like_scales(tmp_path, name):
    a, b, d = (torch.ones(16, 16, dtype=torch.float16) for _ in range(3))
    ops.Gemm(epilogue=lambda accum: {name: accum}).lower(a, b, out={name: d}).export(tmp_path, "layer", target="torch")
    expected = re.search(r"flattened\((.*), args, kwargs\)", (tmp_path / "layer/__init__.py").read_text())[1]
    flattened = runpy.run_path(tmp_path / "layer/_binding.py")["flattened"]
    *_, found = flattened(*ast.literal_eval(expected), (a, b), {"out": {name: d}}).values()
    assert found is d


def test_names_of_operands():
    labels = ["class", "class_", "größe", "A[0]", "A_0", "out['x']", "out['x y']", "size_t", "INT_MAX", "_", "日本"]
    assert member_names(labels) == {
        **{"class": "class_", "class_": "class_2", "größe": "grosse", "A[0]": "A_0_2", "A_0": "A_0", "out['x']": "x"},
        **{"out['x y']": "x_y", "size_t": "size_t_", "INT_MAX": "INT_MAX_", "_": "operand", "日本": "operand_2"},
    }


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        *(({"name": name}, "identifier") for name in ('a"); x(', "", "1st", "größe", "a b", "_a", "a__b", None)),
        *(({"name": name}, "has taken") for name in ("class", "lambda", "std")),
        ({"name": "json", "target": "torch"}, "module of Python"),
        ({"name": "a", "target": "make"}, "target is"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, keywords, message):
    with pytest.raises(ops.OperandError, match=message):
        ops.Gemm().lower(X, W).export(tmp_path / "project", **keywords)
    assert not list(tmp_path.iterdir())


def test_an_empty_call_is_refused(tmp_path):
    for program in (ops.GroupedGemm().lower([], []), ops.Gemm().lower(TensorSpec((0, 512), "f16"), W)):
        with pytest.raises(ops.UnsupportedError, match="no kernel"):
            program.export(tmp_path, "nothing")


def contents(folding):
    return {str(path.relative_to(folding)): path.read_bytes() for path in folding.rglob("*") if path.is_file()}


def test_an_export_replaces_only_its_own_unedited_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    ops.Gemm(split_k=("parallel", 2)).lower(X, W).export(tmp_path, "mlp")
    assert json.loads((tmp_path / MANIFEST).read_text())["version"] == 1
    assert (tmp_path / "src" / "kernel_1.cu").exists()
    ops.Gemm(activation="relu").lower(X, W).export(tmp_path, "mlp")
    assert not (tmp_path / "src" / "kernel_1.cu").exists()

    (tmp_path / "include" / "mlp.h").write_text("edited")
    before = contents(tmp_path)
    with pytest.raises(ops.OperandError, match=r"include/mlp.h.*overwrite=True"):
        ops.Gemm().lower(X, W).export(tmp_path, "mlp")
    assert contents(tmp_path) == before
    ops.Gemm().lower(X, W).export(tmp_path, "mlp", overwrite=True)
    assert b"mlp_create" in contents(tmp_path)["include/mlp.h"] and before["notes.txt"] == b"mine"


def test_a_folder_with_a_project_of_its_own_is_refused(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("mine")
    with pytest.raises(ops.OperandError, match=r"CMakeLists\.txt"):
        export("reduce", tmp_path)
    with pytest.raises(ops.OperandError, match="in the way"):
        export("reduce", tmp_path / "CMakeLists.txt", overwrite=True)
    assert contents(tmp_path) == {"CMakeLists.txt": b"mine"}


@pytest.mark.parametrize("target", ["cmake", "torch"])
def test_an_export_is_small_and_names_no_place_on_this_machine(tmp_path, target):
    x = TensorSpec((8192, 8192), "bf16")
    files = contents(ops.Gemm().lower(x, x).export(tmp_path / "a", "big", target))
    assert files == contents(ops.Gemm().lower(x, x).export(tmp_path / "b", "big", target))
    assert sum(map(len, files.values())) < 200_000
    assert not any(b"site-packages" in text or str(tmp_path).encode() in text for text in files.values())
