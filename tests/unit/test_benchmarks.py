"""The suites' shapes and the report. The timing itself needs a GPU."""

import json

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import calibration, fitting, heuristics
from benchmarks.measuring import own_tuning_records
from benchmarks.results import Row
from cutlass_ops.compiler.cache import Cache
from cutlass_ops.families.timing import FITTED


@pytest.mark.parametrize("name", command.SHAPED)
def test_every_shape_has_kernels(name):
    suite = command.SHAPED[name]
    assert all(suite.plan.lower(**suite.specs(shape)).kernels for shape in suite.shapes)


def test_a_fit_finds_the_constants_that_made_the_times():
    truth, cases = FITTED._replace(latency=1400, read_byte=5e-4), [("NT", (m, 1024, 2048)) for m in (16, 200, 900)]
    every = []
    for number, case in enumerate([*cases, ("TN", (256, 256, 16384)), ("wgrad", (8, 28, 96, 128, 3, 1, 1))]):
        setups = [(calibration.setup_of(config), 1, 0) for config in calibration.candidates(case)]
        measured = json.loads(json.dumps({"suite": case[0], "shape": case[1], "bandwidth": 3352, "setups": setups}))
        every += fitting.samples(number, measured)
    assert len(every) > 150 and any(sample.reduced[1] for sample in every)
    times = fitting.Fit(every).predicted(truth)
    fit = fitting.Fit([sample._replace(nanoseconds=time) for sample, time in zip(every, times, strict=True)])
    assert abs(fit.errors(FITTED)).max() > 0.1 and abs(fit.errors(fit.solve())).max() < 0.02


def test_a_seed_draws_its_own_shapes_of_every_kind():
    first, again, other = map(command.drawn_suites, (5, 5, 6))
    assert all(first[name].shapes == again[name].shapes != other[name].shapes for name in first)
    assert [len(suite.shapes) for suite in first.values()] == [60] * 3 + [40] * 3
    _, _, channels, _, _, strides, groups = zip(*first["drawn_conv"].shapes, strict=True)
    assert 3 in channels and max(strides) > 1 and max(groups) > 1


@pytest.mark.parametrize("name", ["conv", "dgrad", "wgrad"])
@pytest.mark.parametrize(
    "shape", [(2, 6, 8, 16, 3), (2, 9, 3, 8, 7, 2, 1), (1, 8, 3, 8, 4, 4, 1), (2, 7, 8, 8, 7, 1, 8)]
)
def test_a_convolution_and_its_peer_compute_the_same(name, shape):
    suite = command.SHAPED[name]
    specs = suite.specs(shape)
    operands = specs | {
        label: torch.randn(each.shape).half() for label, each in specs.items() if hasattr(each, "shape")
    }
    torch.testing.assert_close(suite.plan.reference(**operands).float(), suite.exact(**operands), rtol=1e-3, atol=1e-3)


def test_nvidias_heuristics_have_a_suggestion_that_we_can_build():
    pytest.importorskip("nvMatmulHeuristics")
    suite = command.SHAPED["drawn_nt"]
    for shape in suite.shapes:
        assert heuristics.advised(suite, shape).lower(**suite.specs(shape)).kernels[0].api == 3


def test_the_report_and_its_chart(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path / "cache"))
    rows = [Row("wide", "a peer", "8x8", 1.0, 8.0), Row("wide", "a peer", "9x9", 4.0, 2.0)]
    monkeypatch.setitem(command.OTHERS, "compile", lambda: rows)
    command.main(["compile", "-o", str(tmp_path)])
    report = json.loads((tmp_path / "results.json").read_text())
    (suite,) = report["suites"]
    assert report["version"] == 1 and [case["ratio"] for case in suite["cases"]] == [8, 0.5]
    assert (suite["geometric_mean"], suite["least"]) == pytest.approx((2, 0.5))
    assert "wide, against a peer: 2.00" in (tmp_path / "chart.svg").read_text()
    assert "2.000, at least 0.500" in capsys.readouterr().out


def test_a_run_shares_kernels_but_no_tuning_records(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path / "cache"))
    usual, old, new = Cache.current(), "0" * 40, "1" * 40
    usual.write(old, "cubin", b"kernel"), usual.write(old, "tuning", b"record")
    with own_tuning_records():
        own = Cache.current()
        assert (own.read(old, "cubin"), own.read(old, "tuning")) == (b"kernel", None)
        own.write(new, "cubin", b"built"), own.write(new, "tuning", b"won")
    assert (usual.read(new, "cubin"), usual.read(new, "tuning")) == (b"built", None)
