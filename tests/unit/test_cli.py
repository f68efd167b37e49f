import os
import subprocess
import sys
import time
import zipfile

import pytest

import cutlass_ops as ops
from cutlass_ops.cli.main import main
from cutlass_ops.compiler.cache import Cache

GEMM = ["-m", "256", "-n", "512", "-k", "128"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "helper.py").write_text("FACTOR = 3\n")
    (tmp_path / "mine.py").write_text(
        "from helper import FACTOR\ndef tripled(accum, s):\n    return accum * s * FACTOR\n"
        "if __name__ == '__main__':\n    raise RuntimeError\n"
    )
    (tmp_path / "broken.py").write_text("1 / 0\n")
    return Cache.current()


def test_emit_prints_what_the_plan_lowers_to(capsys):
    assert main(["emit", *GEMM, "--activation", "leaky_relu:0.1", "--operand", "bias=f32[512]", "--api", "2"]) == 0
    a, b = ops.TensorSpec((256, 128), "bf16"), ops.TensorSpec((128, 512), "bf16", (1, 128))
    program = ops.Gemm(activation=("leaky_relu", 0.1), api=2).lower(a, b, bias=ops.TensorSpec((512,), "f32"))
    assert capsys.readouterr().out == program.source


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-m M -n 512 -k 64 --epilogue mine.py:tripled --operand s=0.5", "* 3.0f"),
        ("-m 64 -n 64 -k 64 --batch B --layout tn --dtype f16 --tile 128x128x64 --cluster 2x1", "f16_128x128x64"),
        ("-m 64 -n 64 -k 4096 --split-k parallel:4 --out-dtype f32", "cutlass_ops_reduce"),
        ("-m 64 -n 64 -k 4096 --split-k 4 --arch sm_80", "stream_k"),
        ("--plan grouped --operand A=f16[T,64] --operand B=f16[8,64,32] --operand offsets=int32[8]", "_grouped"),
        ("--plan fprop --operand A=f16[N,56,56,64] --operand B=f16[64,3,3,64] --padding 1", "fprop"),
        ("--plan wgrad --operand A=f16[2,4,4,8] --operand B=f16[2,6,6,8] --output-shape 8,3,3,8", "wgrad"),
        ("--plan reduce --operand partials=f32[4,8,8]", "cutlass_ops_reduce"),
        ("--plan elementwise --epilogue mine.py:tripled --operand accum=f32[M,64]:column --operand s=f32[]", "tiles"),
    ],
)
def test_every_plan_has_flags(tmp_path, flags, expected):
    assert main(["emit", *flags.split(), "-o", "kernel.cu"]) == 0
    assert expected in (tmp_path / "kernel.cu").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("emit", "Give -m, -n and -k"),
        ("emit -m 8", "go together"),
        ("emit -m 8 -n 8 -k 8 --dtype f17", "not a supported type"),
        ("emit -m 8 -n 8 -k 8 --epilogue nowhere.py:f", "a file that exists"),
        ("emit -m 8 -n 8 -k 8 --epilogue mine.py:other", "Its functions: tripled"),
        ("emit -m 8 -n 8 -k 8 --epilogue broken.py:f", "ZeroDivisionError"),
        ("emit -m 8 -n 8 -k 8 --epilogue mine.py:tripled", "needs the operand 's'"),
        ("emit -m 8 -n 8 -k 8 --tile 64x64", "three sizes"),
        ("emit -m 8 -n 8 -k 8 --stride 2", "for a convolution"),
        ("emit -m 8 -n 8 -k 8 --operand stream=3.5", "stream is"),
        ("emit -m 8 -n 8 -k 8 -o no/such/folder.cu", "No such file"),
        ("export out --name 1st -m 8 -n 8 -k 8", "identifier"),
        ("tune -m M -n 8 -k 8", "dynamic size"),
        ("cache prune", "Say what to remove"),
        ("cache prune --max-size much", "such as 500M"),
        ("cache pack all.zip", "has no kernels"),
        ("cache unpack mine.py", "not a packed cache"),
    ],
)
def test_a_failure_is_one_message_and_status_1(capsys, flags, message):
    assert main(flags.split()) == 1
    printed = capsys.readouterr()
    assert printed.err.startswith("error: ") and message in printed.err and not printed.out


@pytest.mark.parametrize(
    "flags", ["", "build", "emit -m -1", "emit --operand x", "emit --operand x=f17[1]", "export a"]
)
def test_flags_that_cannot_be_read_give_status_2(capsys, flags):
    with pytest.raises(SystemExit) as caught:
        main(flags.split())
    assert caught.value.code == 2 and "usage: cutlass-ops" in capsys.readouterr().err


def test_the_module_runs_and_exports(tmp_path):
    command = [sys.executable, "-m", "cutlass_ops", "export", "my project", "--name", "mlp", *GEMM]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)})
    assert "mlp_create" in (tmp_path / "my project" / "include" / "mlp.h").read_text()


def filled(cache):
    """Three kernels, last used 1, 2 and 3 days ago, and a tuning record."""
    for days, kind in enumerate(("cubin", "cubin", "cubin", "tuning"), 1):
        cache.write(str(days) * 40, kind, os.urandom(10_000))
        os.utime(cache.folder / f"{str(days) * 40}.{kind}", (then := time.time() - days * 86400, then))
    (cache.folder / "notes.txt").write_text("not an entry")


@pytest.mark.parametrize(("flags", "kept"), [("--max-size 25K", "124"), ("--older-than 1.5", "14"), ("--all", "")])
def test_pruning(cache, capsys, flags, kept):
    filled(cache)
    assert main(["cache", "list"]) == main(["cache", "size"]) == 0
    printed = capsys.readouterr().out
    assert printed.index("111111") < printed.index("333333") and "kernels: 3 entries" in printed
    assert main(["cache", "prune", *flags.split()]) == 0
    assert sorted(path.name[0] for path in cache.folder.iterdir()) == [*kept, "n"]


def test_the_cache_keeps_to_its_limit_and_drops_the_longest_unused(cache, monkeypatch):
    filled(cache)
    assert cache.read("3" * 40, "cubin")
    monkeypatch.setenv("CUTLASS_OPS_CACHE_LIMIT", "25K")
    cache.write("5" * 40, "so", os.urandom(10_000))
    assert sorted(entry.path.name[0] for entry in cache.entries()) == ["3", "4", "5"]


def test_a_pack_moves_every_entry(cache, tmp_path, monkeypatch):
    filled(cache)
    assert main(["cache", "pack", "all.zip"]) == 0
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path / "other"))
    assert main(["cache", "unpack", "all.zip"]) == 0
    assert {e.path.name: e.path.read_bytes() for e in Cache.current().entries()} == {
        e.path.name: e.path.read_bytes() for e in cache.entries()
    }
    with zipfile.ZipFile("all.zip") as archive:
        assert archive.comment == b"cutlass-ops cache, format 1"


@pytest.mark.parametrize(
    ("name", "comment", "message"),
    [
        ("../escaped.so", None, "not an intact entry"),
        (f"inner/../../{'a' * 40}.so", None, "not an intact entry"),
        (f"{'a' * 40}.so", None, "not an intact entry"),
        (None, b"cutlass-ops cache, format 2", "Upgrade cutlass-ops"),
        (None, b"", "some other archive"),
    ],
)
def test_a_bad_pack_writes_nothing(cache, tmp_path, monkeypatch, capsys, name, comment, message):
    filled(cache)
    main(["cache", "pack", "all.zip"])
    with zipfile.ZipFile("all.zip", "a") as archive:
        archive.comment = archive.comment if comment is None else comment
        if name:
            archive.writestr(name, b"code")
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path / "other"))
    before = set(tmp_path.rglob("*"))
    assert main(["cache", "unpack", "all.zip"]) == 1
    assert message in capsys.readouterr().err and set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("mode", [0o777, 0o770, 0o1777])
def test_a_cache_that_others_can_write_is_refused(cache, mode):
    filled(cache)
    cache.folder.chmod(mode)
    for use in (lambda: cache.read("1" * 40, "cubin"), lambda: cache.write("1" * 40, "so", b"")):
        with pytest.raises(ops.ToolchainError, match="chmod go-w"):
            use()


def test_another_users_cache_is_refused(cache, monkeypatch):
    filled(cache)
    if os.geteuid() == 0:
        os.chown(cache.folder, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    with pytest.raises(ops.ToolchainError, match="chown"):
        cache.read("1" * 40, "cubin")
