"""Every Python block of the manual, run in its page's order on operands that the page takes for granted.

Without a GPU, each call chooses its kernels and then takes its values from `reference`.
"""

import re
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_ops as ops
from tests.building import install, needs_nvcc
from tests.convolutions import channels_last
from tests.either_device import DEVICE, assert_close, launches  # noqa: F401
from tests.experts import assert_near, by_loop, experts
from tests.exports import swiglu
from tests.gpu.marks import sweep
from tests.gpu.support import assert_matches, product, quarters

BF16 = torch.bfloat16
DOCS = Path(__file__).parents[2] / "docs"

pytestmark = pytest.mark.usefixtures("launches")
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def blocks(page, language="python"):
    text = (DOCS / f"{page}.md").read_text().replace('device="cuda"', f'device="{DEVICE}"')
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def followed(page, which=slice(None), **given):
    scope = {"ops": ops, "torch": torch, "F": F, "np": np, **given}
    for block in blocks(page)[which]:
        exec(block, scope)
    return types.SimpleNamespace(**scope)


def test_every_page_with_code_has_a_test():
    pages = {page.stem for page in DOCS.glob("*.md") if blocks(page.stem)}
    assert {f"test_{page}" for page in pages - {"export"}} <= globals().keys()  # tests/compile builds the export.


def test_readme():
    page = followed("../README")
    expected = page.swiglu(page.x.double() @ page.w.double().T)
    assert (page.h - expected).norm() / expected.norm() < 2e-3
    assert page.y.dtype == BF16
    torch.testing.assert_close(page.z, page.y)


def test_quantized():
    x, w, w_up, w_down = (torch.randn(n, 256, device=DEVICE, dtype=BF16) / 16 for n in (40, 136, 512, 256))
    model = torch.nn.Sequential(torch.nn.Linear(256, 8)).to(DEVICE, BF16)
    page = followed("quantized", x=x, w=w, w_up=w_up, w_down=w_down, model=model)
    assert type(model[0]) is ops.nn.QuantizedLinear
    for found, expected in ((page.z, x @ w.T), (page.out, swiglu(x @ w_up.T) @ w_down.T)):
        assert torch.dist(found, expected) < 0.15 * expected.norm()


def test_experts():
    x, gate_up, down, _, _ = experts(30, 4, 2, 64, 72)
    router, up = torch.nn.Linear(64, 4).to(DEVICE, BF16), gate_up[:, 72:]
    page = followed("experts", x=x, router=router, gate_up_weight=gate_up, down_weight=down, up=up)
    assert_near([page.y], [by_loop(x.double(), gate_up.double(), down.double(), page.ids, page.weights.double())])
    assert router.weight.grad.any()
    hidden = (up[page.sorted_ids].double() @ x[page.order // 2, :, None].double()).relu().square()
    assert_near([page.by_row], [(down[page.sorted_ids].double() @ hidden)[..., 0]])


def test_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = followed("tutorial")
    assert_close(page.product.double(), product(page.x, page.w.T), 1e-2)
    assert_close(page.y.double(), page.expected + page.residual, 1e-2)
    assert "__global__" in capsys.readouterr().out
    assert page.losses[-1] < 0.7 * page.losses[0]
    assert Path("fused_layer/pyproject.toml").exists()


@needs_gpu
@needs_nvcc
@pytest.mark.sweep
def test_the_export_of_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = vars(followed("tutorial"))
    install(tmp_path / "fused_layer", tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    exec(blocks("tutorial", "py")[0], scope)
    assert torch.equal(scope["shorter"], scope["y"][:100])


def test_api():
    A, B, C, b, partials = quarters(64, 32), quarters(32, 48), quarters(64, 48), quarters(48), quarters(3, 64, 48)
    assert_matches(followed("api", slice(1), A=A, B=B, C=C, D=C * 0, b=b).D, (2 * product(A, B) + C + b).relu())
    assert_matches(followed("api", slice(1, None), partials=partials, b=b).D, (partials.sum(0) + b).relu())


def test_conv():
    x, w, r = (channels_last(quarters(*shape)) for shape in ((2, 16, 9, 9), (32, 16, 3, 3), (2, 32, 9, 9)))
    g, b = quarters(32), quarters(32)
    page = followed("conv", x=x, w=w, r=r, g=g, b=b)
    assert_matches(
        page.y, page.block(F.conv2d(x.double(), w.double(), padding=1), g[:, None, None], b[:, None, None], r)
    )


def test_tracing():
    x, mask = quarters(40, 64), quarters(40, 64) > 0
    page = followed("tracing", x=x, mask=mask)
    assert torch.equal(page.y, (x * 0.125).masked_fill(mask, -65504))
    assert torch.equal(page.z, (x * 0.5).masked_fill(mask, -65504))


def test_elementwise():
    x, bias = quarters(40, 64), quarters(64)
    expected = F.gelu(x.double() * 0.5 + bias)
    assert_matches(followed("elementwise", x=x, bias=bias).y, expected)
    assert_matches(x, expected)


def test_epilogues():
    x, w, hidden, b = quarters(64, 32), quarters(48, 32), quarters(64, 48), quarters(48)
    page, exact = followed("epilogues", x=x, w=w, hidden=hidden, b=b, w_gate=w[:24], w_up=w[24:]), product(x, w.T)
    assert_matches(page.h, swiglu(exact), slack=1e-3)
    for name, expected in page.residual(exact, b, hidden).items():
        assert_matches(page.out[name], expected)
    assert_matches(page.plan.run(x, w.T, bias=b), F.softsign(exact + b))
    gated = ops.Gemm(epilogue=page.clamped_swiglu).run(x, w.T, bias=b)
    assert_matches(gated["D"], page.clamped_swiglu(exact, b)["D"], slack=1e-3)
    target, turns = torch.arange(64, device=DEVICE) % 48, {"cos": quarters(64, 64), "sin": quarters(64, 64)}
    found = ops.Gemm(epilogue=page.statistics).run(x, w.T, target=target)
    for name, expected in page.statistics(exact, target).items():
        assert_close(found[name].double(), expected.double(), 1e-3)
    wide = quarters(32, 128)
    assert_matches(ops.Gemm(epilogue=page.rope).run(x, wide, **turns), page.rope(product(x, wide), **turns))


def test_grouped():
    sizes, x, w = [5, 0, 70], quarters(75, 64), quarters(3, 128, 64)
    page = followed("grouped", sizes=torch.tensor(sizes, device=DEVICE), x=x, w=w, swiglu=swiglu)
    expected = torch.cat([swiglu(product(rows, each.T)) for rows, each in zip(x.split(sizes), w, strict=True)])
    assert_matches(page.h, expected, slack=1e-3)


@pytest.mark.parametrize("which", [slice(4), sweep(slice(None))])
def test_jit(which):
    x, w, bias = (quarters(*shape, dtype=BF16) for shape in ((64, 32), (48, 32), (48,)))
    weights = {"w_gate": w / 4, "w_up": quarters(48, 32, dtype=BF16), "w_down": quarters(32, 48, dtype=BF16)}
    page, C = followed("jit", which, x=x, w=w, bias=bias, **weights), quarters(64, 48, dtype=BF16)
    up = page.w_up.detach().double().requires_grad_()
    page.mlp.__wrapped__(x.double(), page.w_gate.double(), up, page.w_down.double()).sum().backward()
    assert (page.w_up.grad - up.grad).norm() < 1e-2 * up.grad.norm()
    assert_matches(page.y, F.gelu(product(x, w.T) + bias), slack=1e-3)
    page.gemm(x, w.T, C)
    assert_matches(C, product(x, w.T))


def test_models(capsys):
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.ReLU()).to(DEVICE, BF16)
    followed("models", model=model, x=(x := quarters(64, 32, dtype=BF16)))
    assert_close(model[0].bias.grad, (model(x) > 0).sum(0).to(BF16))
    assert "with relu" in capsys.readouterr().out


def test_migrating(tmp_path, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    A, B, C, D, bias = (quarters(*shape) for shape in ((64, 32), (32, 48), (64, 48), (64, 48), (64, 1)))
    page = followed("migrating", slice(1), A=A, B=B, C=C, D=D)
    assert_matches(D, (2 * product(A, B) + C).relu())
    tensors = {"C": C, "bias": bias, "D": D, "F_max": torch.zeros(1, device=DEVICE)}
    examples = {"accum": product(A, B).float(), "alpha": 0.5, **tensors}
    (file := tmp_path / "page.py").write_text(blocks("migrating")[1])  # `trace` reads a function's source.
    page.plan.activation = page.cutlass_cppgen.epilogue.identity
    exec(compile(file.read_text(), file, "exec"), {**vars(page), **tensors, "example_tensors": examples})
    assert_matches(D, (0.5 * product(A, B) + C + bias).relu())
    assert tensors["F_max"].item() == (0.5 * product(A, B) + C).max().item()


@pytest.mark.sweep
def test_pytorch():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    theirs = llama.LlamaMLP(llama.LlamaConfig(hidden_size=4096, intermediate_size=14336)).to(DEVICE, BF16)
    x, gradient = (quarters(4, 2048 if DEVICE == "cuda" else 2, 4096, dtype=BF16) for _ in range(2))
    layer, x = types.SimpleNamespace(mlp=theirs), x.requires_grad_()
    followed("pytorch", llama_layer=layer, x=x, gradient=gradient)
    (expected,) = torch.autograd.grad(theirs(x), x, gradient)
    assert (x.grad - expected).float().norm() < 2e-2 * expected.float().norm()


@needs_gpu
def test_tuning(tuning_cache, capsys):
    x, w = quarters(520, 256), quarters(384, 256)
    page = followed("tuning", plan=ops.Gemm(api=2), x=x, w=w)
    assert "True" in capsys.readouterr().out
    assert_matches(page.plan.run(x, w.T), product(x, w.T))
