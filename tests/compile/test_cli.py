import pytest

from cutlass_ops.cli.main import main
from cutlass_ops.compiler import jobs
from cutlass_ops.runtime import driver
from tests import machine

COMPILE = ["compile", "-m", "16", "-n", "16", "-k", "16", "--api", "2"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def test_doctor_passes_here(capsys):
    assert main(["doctor", "--no-gpu"]) == 0
    assert main(["doctor"]) == (not machine.has_gpu())
    assert capsys.readouterr().out.count("ok    NVRTC") == 2


@pytest.mark.parametrize(
    ("variable", "value", "check", "fix"),
    [
        ("CUTLASS_PATH", "/no/such", "headers", "unset it"),
        ("CUTLASS_OPS_CACHE_DIR", "/dev/null/cache", "cache", "Set CUTLASS_OPS_CACHE_DIR"),
    ],
)
def test_doctor_gives_the_fix(monkeypatch, capsys, variable, value, check, fix):
    monkeypatch.setenv(variable, value)
    assert main(["doctor", "--no-gpu"]) == 1
    (failure,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("FAIL"))
    assert failure.startswith(f"FAIL  {check}") and fix in failure


@pytest.mark.parametrize(("capability", "status", "word"), [(90, 0, "note"), (80, 1, "FAIL")])
def test_only_a_gpu_without_our_own_kernel_needs_a_host_compiler(monkeypatch, capsys, capability, status, word):
    monkeypatch.setenv("CXX", "/no/such/g++")
    monkeypatch.setattr(driver, "device_count", lambda: 1)
    monkeypatch.setattr(driver, "device", lambda index: driver.Device(index, capability, 100, None, "A GPU"))
    assert main(["doctor", "--no-gpu"]) == status
    (line,) = (line for line in capsys.readouterr().out.splitlines() if not line.startswith("ok"))
    assert line.startswith(f"{word}  host compiler") and "set CXX" in line and "only 2.x and stock kernels" in line


def test_a_packed_cache_needs_no_compiler_and_a_switch_forbids_one(tmp_path, monkeypatch, capsys):
    assert main(COMPILE) == main(["cache", "pack", "kernels.zip"]) == main(["cache", "list"]) == 0
    assert capsys.readouterr().out.count("cutlass_ops_gemm_2x_bf16") == 2

    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path / "elsewhere"))
    with monkeypatch.context() as switched:
        switched.setenv("CUTLASS_OPS_NO_COMPILE", "1")
        assert main(COMPILE) == 1
        assert "CUTLASS_OPS_NO_COMPILE forbids" in capsys.readouterr().err
        switched.setattr(jobs, "nvrtc_version", lambda: "13.9")
        assert main(["cache", "unpack", "kernels.zip"]) == main(COMPILE) == 0
        assert main([*COMPILE, "--activation", "relu"]) == 1

    monkeypatch.setenv("CXX", "/no/such/g++")
    monkeypatch.setattr(jobs, "nvrtc_version", lambda: None)
    assert main(COMPILE) == 0


def test_doctor_names_any_fault_and_goes_on(monkeypatch, capsys):
    def fail(*args):
        raise AttributeError("module 'os' has no attribute 'anything'")

    monkeypatch.setattr(driver, "_initialised", fail)
    monkeypatch.setattr("cutlass_ops.cli.doctor.load_library", fail)
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert printed.count("AttributeError: module 'os'") == 3 and "ok    cache" in printed


def test_a_host_library_loads_on_a_python_without_memfd_create(monkeypatch, capsys):
    monkeypatch.delattr("os.memfd_create", raising=False)
    monkeypatch.setattr("cutlass_ops.compiler.build._loaded", {})
    main(["doctor", "--no-gpu"])
    assert "ok    host compiler" in capsys.readouterr().out
