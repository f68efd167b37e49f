import ast
import importlib.util
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cutlass_ops as ops
import cutlass_ops.compat as cutlass_cppgen
from cutlass_ops.compat import DataType, LayoutType, OpcodeClass
from cutlass_ops.compat.shape import Conv2DProblemSize, GemmCoord
from tests.either_device import DEVICE, launches  # noqa: F401

ROW, COLUMN = LayoutType.RowMajor, LayoutType.ColumnMajor


def gemm(**keywords):
    return cutlass_cppgen.op.Gemm(**{"element": np.float16, "layout": ROW, "cc": 80, **keywords})


def kernel_of(plan, *args):
    (kernel,) = (kernel for kernel in plan.construct(*args).program.kernels if kernel.tile)
    return kernel


@pytest.mark.parametrize(
    "path",
    [
        "op.gemm.Gemm", "op.gemm_grouped.GroupedGemm", "op.conv.Conv2dWgrad", "op.op.OperationBase",
        "emit.pytorch.pytorch", "epilogue.relu", "epilogue.evt_ops.reshape", "backend.evt.Tensor",
        "backend.evt.ir.tensor.Tensor", "backend.utils.device.device_cc", "backend.library.TileDescription",
        "shape.MatrixCoord", "swizzle.get_swizzling_functors", "utils.profiler.CUDAEventProfiler",
    ],
)  # fmt: skip
def test_names_are_where_programs_import_them(path):
    module, _, name = path.rpartition(".")
    assert callable(getattr(importlib.import_module(f"cutlass_ops.compat.{module}"), name))


def test_it_needs_neither_torch_nor_the_package_it_replaces():
    script = (
        "import sys, cutlass_ops.compat as c; c.Gemm(element='f16').construct();"
        "print([m for m in ('torch', 'cupy', 'cutlass_cppgen') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_all_but_the_visitors_is_written_on_the_public_api():
    """A visitor is traced by the library's tracer, and its graph is then rewritten."""
    files = (path for path in Path(cutlass_cppgen.__file__).parent.rglob("*.py") if path.parent.name != "epilogue")
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    inner = {name for name in modules if name.startswith("cutlass_ops.") and not name.startswith("cutlass_ops.compat")}
    assert inner == {"cutlass_ops.arguments.dtypes"}


def test_every_way_to_declare_operands_gives_the_same_kernel():
    A, B = np.zeros((8, 8), np.float16), torch.zeros(8, 8, dtype=torch.float16).T
    plans = [
        cutlass_cppgen.Gemm(A, B, A, A, cc=80),
        gemm(element=DataType.f16, layout_B=COLUMN),
        gemm(element=np.float32, layout=COLUMN, layout_A=ROW, element_A=torch.float16, B=B, C=A, D=A),
    ]
    assert len({plan.construct().rt_module.emit() for plan in plans}) == 1
    assert plans[0].construct().rt_module.emit() != gemm().construct().rt_module.emit()


@pytest.mark.parametrize(
    ("keywords", "arch", "api"),
    [
        ({"cc": 80}, "sm_80", 2),
        ({"cc": 75}, "sm_80", 2),
        ({"cc": 90}, "sm_90a", 3),
        ({"cc": 90, "kernel_cc": 80}, "sm_90a", 2),
    ],
)
def test_compute_capabilities_choose_the_generation(keywords, arch, api):
    kernel = kernel_of(gemm(**keywords))
    assert (kernel.arch, kernel.api) == (arch, api)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"element": None}, "type of A is unknown"),
        ({"A": np.zeros((8, 8), np.float16), "element_A": np.float16}, "Both the tensor A and element_A"),
        ({"layout": "diagonal"}, "layout of A"),
        ({"element_B": np.float32}, "A is float16 and B is float32"),
        ({"element_accumulator": np.int32}, "accumulates in"),
        ({"cc": "sm_80"}, "compute capability"),
        ({"kernel_cc": 90}, "cannot run such kernels"),
    ],
)
def test_a_bad_constructor_is_refused(keywords, message):
    with pytest.raises(ops.Error, match=message):
        gemm(**keywords)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("activation", "swish", "Use one of gelu"),
        ("activation", ("relu", 0.5), "takes no settings"),
        ("opclass", "wmma_tensor_op", "TensorOp or"),
        ("math_operation", "xor_popc", "no binary"),
        ("swizzling_functor", 3, "SwizzlingFunctor"),
        ("epilogue_visitor", abs, "epilogue.trace"),
        ("tile_description", {"shape": [1, 2, 3]}, "has no 'shape'"),
        ("tile_description", {"threadblock_shape": [128, 128]}, "three integers"),
        ("tile_description", {"stages": 20}, "shared memory"),
        ("tile_description", {"cluster_shape": [2, 1, 1]}, "need cc 90"),
    ],
)
def test_a_bad_setting_is_refused_and_changes_nothing(name, value, message):
    plan = gemm()
    before = getattr(plan, name)
    with pytest.raises(ops.Error, match=message):
        setattr(plan, name, value)
    assert getattr(plan, name) == before


def test_a_bad_call_is_refused_before_the_gpu_is_looked_for():
    x = np.zeros((8, 8), np.float16)
    grouped, conv = cutlass_cppgen.GroupedGemm(element="f16", cc=80), cutlass_cppgen.Conv2d(element="f16", cc=80)
    for call, message in [
        (lambda: gemm().run(x, x, x), "D is missing"),
        (lambda: gemm().run(x, x.tolist(), x, x), "B is a list"),
        (lambda: gemm().run(x, x, x.astype("f"), x.copy()), "C is float32"),
        (lambda: gemm().run(x, x, None, x.copy(), beta=1), "no C"),
        (lambda: gemm(element_C=DataType.void).run(x, x, x, x), "void"),
        (lambda: gemm().run(x, x, x, x, visitor_args={"D": x}), "no visitor"),
        (lambda: gemm().construct(alignment_A=16), "alignment_A"),
        (lambda: grouped.run([x], [x, x], [x], [x]), "B has 2"),
        (lambda: conv.run(x, x, x, x), "four axes"),
        (lambda: conv.run(x, x, x, x, split_k=2), "split_k"),
        (lambda: setattr(conv, "epilogue_visitor", abs), "visitor_args"),
        (lambda: setattr(grouped, "swizzling_functor", "stream_k"), "no stream-K"),
        (lambda: setattr(cutlass_cppgen.Conv2dDgrad(element="f16"), "iterator_algorithm", "few_channels"), "fprop"),
    ]:
        with pytest.raises(ops.Error, match=message):
            call()


def test_a_tensor_that_contradicts_its_declared_layout_is_refused():
    x = np.zeros((8, 8), np.float16)
    with pytest.raises(ops.OperandError, match="B is declared ColumnMajor"):
        gemm(layout_B=COLUMN).run(x, x, x, x.copy())


@pytest.mark.usefixtures("launches")
def test_parameters_are_accepted_and_a_backward_pass_through_the_result_is_refused():
    plan, x, w = gemm(element=torch.float32), torch.ones(8, 8, device=DEVICE), torch.ones(8, 8, device=DEVICE)
    w.requires_grad_()
    for D in (torch.zeros_like(x), torch.zeros(2, 8, 8, device=DEVICE)[1]):
        plan.run(x, w, None, D, sync=False)
        assert (D == 8).all()
        with pytest.raises(ops.UnsupportedError, match="has no derivative"):
            (D + w).sum().backward()
    with torch.no_grad():
        plan.run(x, w, None, D := torch.zeros_like(x), sync=False)
    assert (D == 8).all() and not D.requires_grad
    with pytest.raises(ops.OperandError, match="no_grad"):
        plan.run(x, x, None, w, sync=False)
    assert (w == 1).all()


def test_each_activation_is_fused_and_also_runs_on_tensors():
    plan, x, sources = gemm(), torch.linspace(-4, 4, 17), set()
    for activation in plan.activations():
        plan.activation = name = activation.__name__
        assert plan.activation is activation
        sources.add(kernel_of(plan).source)
        settings = [0.2] if name == "leaky_relu" else []
        expected = x if name == "identity" else getattr(torch.nn.functional, name)(x, *settings)
        torch.testing.assert_close(activation(x), expected)
        np.testing.assert_allclose(activation(x.numpy()), expected, atol=1e-6)
    assert len(sources) == 8


def test_opclass_and_swizzle_reach_the_kernel():
    plan = gemm(element=np.float32)
    assert plan.opclass == OpcodeClass.Simt and "OpClassSimt" in kernel_of(plan).source
    plan.opclass = "tensor_op"
    assert "tf32" in kernel_of(plan).name and "StreamK" not in kernel_of(plan).source
    plan.swizzling_functor = cutlass_cppgen.swizzle.ThreadblockSwizzleStreamK
    assert "StreamK" in kernel_of(plan).source


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cc", [80, 90])
@pytest.mark.parametrize("kind", ["Gemm", "GroupedGemm", "Conv2dFprop", "Conv2dDgrad", "Conv2dWgrad"])
def test_every_listed_tile_is_the_one_that_is_built(kind, cc):
    plan = getattr(cutlass_cppgen, kind)(element=DataType.f16, cc=cc)
    descriptions = plan.tile_descriptions()
    assert len({str(td) for td in descriptions}) == len(descriptions) > 5
    for td in descriptions:
        assert plan.construct(td).tile_description == td == plan.tile_description


@pytest.mark.parametrize("cc", [80, 90])
def test_later_calls_need_no_kernel_but_the_compiled_one(cc, monkeypatch):
    sources = []
    monkeypatch.setattr(ops.Program, "compile", lambda self: sources.append(self.source) or self)
    monkeypatch.setattr(ops.Gemm, "run", ops.Gemm.compile)
    plan = gemm(cc=cc)
    plan.compile()
    for m, n, k in ((128, 64, 32), (2048, 512, 256), (64, 64, 8192)):
        plan.run(*(np.zeros(shape, np.float16) for shape in ((m, k), (k, n), (m, n), (m, n))))
    assert sources == sources[:1] * 4


def test_the_librarys_own_tile_description_is_read():
    td = cutlass_cppgen.TileDescription([128, 256, 64], 0, [4, 1, 1], None, 90, 90, [2, 1, 1])
    tile = kernel_of(gemm(cc=90), td).tile
    assert (tile.label, tile.cluster) == ("128x256x64", (2, 1))


def test_an_iterator_algorithm_selects_2x():
    plan = cutlass_cppgen.Conv2dFprop(element_input="f16", element_weight="f16", element="f32", cc=90)
    assert kernel_of(plan).api == 3
    plan.iterator_algorithm = "analytic"
    assert kernel_of(plan).api == 2


def test_named_convolutions_take_their_arguments_in_either_order(monkeypatch):
    calls = []
    monkeypatch.setattr(ops.Conv2d, "run", lambda self, A, B, C, D, **keywords: calls.append(keywords))
    plan, x = cutlass_cppgen.Conv2dDgrad(element="f16", cc=80), np.zeros((1, 4, 4, 8), np.float16)
    plan.run(x, x, x, x, (2, 1), (1, 1), (1, 3), 2.0, 0.5)
    plan.run(x, x, x, x, 2.0, 0.5, (2, 1), (1, 1), (1, 3))
    plan.run(grad_output=x, weight=x, grad_input=x, beta=0.5, alpha=2.0, dilation=(1, 3), stride=(2, 1), padding=(1, 1))
    geometry = {"stride": (2, 1), "padding": (1, 1), "dilation": (1, 3)}
    assert calls == [{**geometry, "alpha": 2.0, "beta": 0.5, "stream": None}] * 3


def test_shapes():
    y = torch.conv2d(torch.zeros(2, 3, 11, 9), torch.zeros(5, 3, 3, 2), None, (2, 1), (1, 0), (2, 3))
    size = cutlass_cppgen.Conv2d.output_size((2, 11, 9, 3), (5, 3, 2, 3), (1, 0), (2, 1), (2, 3))
    assert size == y.permute(0, 2, 3, 1).shape
    problem = Conv2DProblemSize.from_sizes((2, 8, 8, 4), (16, 3, 3, 4))
    assert problem.implicit_gemm_size("fprop") == GemmCoord(128, 16, 36)
    assert [GemmCoord(1, 2, 3).kn.leading_dimension(layout) for layout in (ROW, COLUMN)] == [2, 3]


def test_emit_refuses_what_it_cannot_make(tmp_path):
    operation = cutlass_cppgen.Conv2d(element="f16", cc=80).construct()
    (tmp_path / "pyproject.toml").write_text("mine")
    for op, name, message in [(gemm(), "m", "construct"), (operation, "a-b", "identifier"), (operation, "m", "exists")]:
        with pytest.raises(ops.OperandError, match=message):
            cutlass_cppgen.emit.pytorch(op, name, 80, sourcedir=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_project_of_a_convolution_keeps_the_plans_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(ops.Conv2d, "run", ops.Conv2d.reference)
    plan = cutlass_cppgen.Conv2d(element="f32", cc=80)
    for plan.activation in ("tanh", "relu"):  # The second project replaces the first.
        operation = plan.construct(plan.tile_descriptions()[0])
        assert cutlass_cppgen.emit.pytorch(operation, "conv", 80, sourcedir=str(tmp_path / "out")) is None
    run = runpy.run_path(tmp_path / "out/conv/__init__.py")["run"]
    x, w = torch.randn(1, 4, 6, 6), torch.randn(8, 4, 3, 3)
    torch.testing.assert_close(run(x, w, stride=(2, 2)), torch.conv2d(x, w, None, 2, 1).relu())


def exported_run(plan, name, directory, monkeypatch):
    """The project's Python, with PyTorch standing in for the library that building it would make."""
    cutlass_cppgen.emit.pytorch(plan.construct(), name, 80, sourcedir=directory)
    assert (directory / "pyproject.toml").is_file() and (directory / "CMakeLists.txt").is_file()

    def launch(self, tensors, numbers):
        given = dict(zip((operand.name for operand in self.operands), tensors, strict=True))
        A, B, C, D = ([t for label, t in given.items() if label.upper().startswith(letter)] for letter in "ABCD")
        alpha, beta = (*numbers, 0)[:2]
        for index, (a, b, d) in enumerate(zip(A, B, D, strict=True)):
            assert a.is_contiguous() and b.T.is_contiguous()
            d.copy_(alpha * a @ b + (beta * C[index] if beta else 0))

    def construct(self, name, operands, number_types):
        self.operands = operands

    spec = importlib.util.spec_from_file_location(f"{name}._binding", directory / name / "_binding.py")
    monkeypatch.setitem(sys.modules, spec.name, binding := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(binding)
    binding.Library = type("Library", (), {"__init__": construct, "check": lambda *args: None, "launch": launch})
    monkeypatch.syspath_prepend(directory)
    return importlib.import_module(name).run


def test_an_exported_gemm_has_the_modules_signature(tmp_path, monkeypatch):
    run = exported_run(gemm(element="f32", layout_B=COLUMN), "compat_gemm", tmp_path, monkeypatch)
    A, B, C = torch.randn(8, 16), torch.randn(16, 24), torch.randn(8, 24)
    torch.testing.assert_close(run(A, B), A @ B)
    torch.testing.assert_close(run(A, B, C, 2, beta=3), 2 * A @ B + 3 * C)
    with pytest.raises(ValueError, match="no C"):
        run(A, B, beta=1)


@pytest.mark.parametrize("element_C", [DataType.f32, DataType.void])
def test_an_exported_grouped_gemm_takes_any_number_of_groups(element_C, tmp_path, monkeypatch):
    plan = cutlass_cppgen.GroupedGemm(element="f32", element_C=element_C, layout_B=COLUMN, cc=80)
    run = exported_run(plan, f"compat_grouped_{element_C.name}", tmp_path, monkeypatch)
    for count in (0, 3, 19):
        As, Bs = [torch.randn(4 + g, 8) for g in range(count)], [torch.randn(8, 12) for _ in range(count)]
        torch.testing.assert_close(run(As, Bs, alpha=2.0), [2 * A @ B for A, B in zip(As, Bs, strict=True)])


def test_an_exported_product_of_integers_takes_the_default_factors(tmp_path, monkeypatch):
    plan = gemm(element="s8", element_C="s32", element_D="s32", layout_B=COLUMN)
    run = exported_run(plan, "compat_integers", tmp_path, monkeypatch)
    A, B = (torch.randint(-2, 3, (16, 16), dtype=torch.int8) for _ in range(2))
    assert torch.equal(run(A, B), A.int() @ B.int())


def test_the_helpers_that_programs_import():
    from cutlass_ops.compat.backend.epilogue import relu
    from cutlass_ops.compat.utils import datatypes

    exec("from cutlass_ops.compat.backend import *", scope := {})
    kinds, layouts = scope["DataType"], scope["LayoutType"]
    assert scope["np"] is np and relu(np.array([-1.0, 2.0])).tolist() == [0, 2]
    assert (datatypes.torch_type(kinds.e4m3), datatypes.numpy_type(kinds.s8)) == (torch.float8_e4m3fn, np.int8)
    assert [*map(datatypes.library_type, (torch.bfloat16, np.float16, kinds.s4))] == [kinds.bf16, kinds.f16, kinds.s4]
    assert datatypes.torch_type(kinds.s4) is datatypes.torch_library_type(np.float16) is None
    assert datatypes.get_datatype_and_layout(np.ones((2, 3), "f4").T) == (kinds.f32, layouts.ColumnMajor)
    assert datatypes.get_tensor_shape(torch.ones(2, 3, 4, 5), op="CONV") == (2, 4, 5, 3)
