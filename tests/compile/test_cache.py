"""The disk cache and the compiler processes. The copy kernel stands in for all, as it builds in seconds."""

import contextlib
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import cutlass_ops as ops
from cutlass_ops import TensorSpec, epilogues
from cutlass_ops.compiler import pool
from cutlass_ops.compiler.build import build, jobs_for
from cutlass_ops.compiler.cache import FORMAT_VERSION, Cache
from cutlass_ops.compiler.toolchain import library_headers
from tests.compile.support import Smallest

ROOT = Path(__file__).parents[2]
KERNEL = Smallest("sm_80")
A, B = TensorSpec((16, 16), "f16"), TensorSpec((16, 16), "f16")

# It has no __main__ guard, and says so each time that it is run.
SCRIPT = """
print("started", flush=True)
from cutlass_ops.compiler.build import build, jobs_for
from tests.compile.support import Smallest
print(len(build(jobs_for([Smallest("sm_80")]))[0].cubin))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "a cache with spaces"
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def compiles(monkeypatch):
    """The kind of each job that really ran."""
    kinds, compile_ = [], pool._compile
    monkeypatch.setattr(pool, "_compile", lambda job, *rest: kinds.append(job.kind) or compile_(job, *rest))
    return kinds


@pytest.fixture
def start(tmp_path):
    """Runs SCRIPT from an empty folder, which must stay empty."""
    folder, script = tmp_path / "working", tmp_path / "script.py"
    folder.mkdir()
    script.write_text(SCRIPT)

    def started(**options):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
        return subprocess.Popen(
            [sys.executable, script],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
            **options,
        )

    yield started
    assert not list(folder.iterdir())


def wrap_compiler(tmp_path, monkeypatch, before):
    wrapper = tmp_path / "cxx"
    wrapper.write_text(f'#!/bin/sh\n{before}\nexec g++ "$@"\n')
    wrapper.chmod(0o700)
    monkeypatch.setenv("CXX", str(wrapper))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_entries_are_reused_and_damaged_ones_rebuilt(cache, compiles):
    (first,) = build(jobs_for([KERNEL]))
    build(jobs_for([KERNEL]))
    assert sorted(compiles) == ["cubin", "so"]
    assert cache.stat().st_mode & 0o077 == 0

    (cubin,), (library,) = cache.glob("*.cubin"), cache.glob("*.so")
    cubin.write_bytes(cubin.read_bytes()[:-20])
    library.write_bytes(b"")
    assert build(jobs_for([KERNEL]))[0].cubin == first.cubin
    assert len(compiles) == 4


def test_a_library_that_this_machine_cannot_load_is_rebuilt(cache, compiles):
    ((_, host),) = pairs = jobs_for([KERNEL])
    Cache(cache).write(host.key, host.kind, b"built for another machine")
    assert build(pairs)[0].facts.params_bytes == 8
    assert sorted(compiles) == ["cubin", "so"]


def test_the_stored_format(cache):
    checksum = "8113c47cdb60bb68bd39e779b432ac672c1785aeaeebb642e02b6a289c2407a8"
    entry = b"CUTLOPS\0\1\0\0\0" + bytes.fromhex(checksum + "789c2b48acccc94f4c01000bdd02eb")
    assert FORMAT_VERSION == 1
    cache.mkdir()
    for name, content, expected in [
        ("key.cubin", entry, b"payload"),
        ("other.cubin", entry, None),
        ("key.cubin", entry[:8] + b"\2" + entry[9:], None),
        ("key.cubin", entry[:-1] + b"?", None),
    ]:
        (cache / name).write_bytes(content)
        assert Cache(cache).read(*name.split(".")) == expected


def test_eight_processes_compile_once(tmp_path, monkeypatch, start):
    wrap_compiler(tmp_path, monkeypatch, f"echo ran >> '{tmp_path}/runs'")
    outputs = [process.communicate()[0] for process in [start() for _ in range(8)]]
    assert len(set(outputs)) == 1
    assert outputs[0].count("started") == 1 and int(outputs[0].split()[-1]) > 0
    assert (tmp_path / "runs").read_text() == "ran\n"


def processes_in(folder):
    """Those that work below it."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            found += [link] * os.readlink(link).startswith(str(folder))
    return found


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_an_ended_compile_leaves_nothing_behind(tmp_path, monkeypatch, cache, start, ending):
    marker, temporary = tmp_path / "marker", tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    wrap_compiler(tmp_path, monkeypatch, f"[ -e '{marker}' ] || {{ touch '{marker}'; sleep 600; }}")
    process = start(stderr=subprocess.DEVNULL, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_for(marker.exists)
    assert processes_in(temporary)
    time.sleep(0.3)  # So that the kernel's compiler is under way too.
    process.send_signal(ending)
    process.communicate(timeout=30)
    wait_for(lambda: not processes_in(temporary) and not list(temporary.iterdir()))
    assert not list(cache.glob("*.so")) and (ending == signal.SIGKILL or not list(cache.glob(".*")))
    assert int(start().communicate()[0].split()[-1]) > 0
    assert not list(cache.glob(".*"))


def test_a_new_formula_is_linked_into_the_kernel_that_another_left(compiles, monkeypatch):
    first, second = (ops.Gemm(epilogue=f, api=2).compile(A, B) for f in (lambda acc: acc + 1, lambda acc: acc + 2))
    assert sorted(compiles) == ["cubin", "cubin", "ltoir", "so"]
    assert first.kernels[0].cubin != second.kernels[0].cubin
    monkeypatch.setattr("cutlass_ops.compiler.build.can_link", lambda: False)
    assert ops.Gemm(epilogue=lambda acc: acc + 3, api=2).compile(A, B).kernels[0].cubin.startswith(b"\x7fELF")


def test_a_terminal_shows_progress_and_a_pipe_does_not(cache, start):
    reader, terminal = pty.openpty()
    start(stderr=terminal).communicate()
    assert b"Compiling cutlass_ops_smallest" in os.read(reader, 4096)
    shutil.rmtree(cache)
    assert start(stderr=subprocess.PIPE).communicate()[1] == ""


def test_a_cache_that_cannot_be_written_still_works(tmp_path, monkeypatch, compiles):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(RuntimeWarning, match="cannot write to its cache"):
        assert build(jobs_for([KERNEL]))[0].cubin == build(jobs_for([KERNEL]))[0].cubin
    assert len(compiles) == 2


def keys(function=None, **options):
    (kernel,) = ops.Gemm(epilogue=function, api=2, **options).lower(A, B).kernels
    return [job.key for job in jobs_for([kernel._kernel])[0]]


def test_keys_follow_formula_and_architecture():
    (cubin, library), (other_cubin, other_library) = keys(lambda acc: acc + 1), keys(lambda acc: acc + 2)
    assert cubin != other_cubin
    assert library == other_library
    assert keys(arch="sm_80")[0] != keys(arch="sm_86")[0]


def test_keys_follow_the_headers_contents_and_not_their_place(tmp_path, monkeypatch):
    installed = keys()
    shutil.copytree(library_headers().directories[1], tmp_path / "my cutlass" / "include")
    monkeypatch.setenv("CUTLASS_PATH", str(tmp_path / "my cutlass"))
    assert keys() == installed
    with (tmp_path / "my cutlass" / "include" / "cutlass" / "half.h").open("a") as header:
        header.write("\n#error edited\n")
    assert set(keys()).isdisjoint(installed)
    with pytest.raises(ops.CompileError, match="edited"):
        build(jobs_for([KERNEL]))


def test_a_failed_build_is_short_and_names_its_source():
    broken = epilogues.define_operation("broken", "no_such_function({0})", abs)
    with pytest.raises(ops.CompileError, match=r"NVRTC could not build(.|\n)*no_such_function") as caught:
        ops.Gemm(epilogue=lambda accum: broken(accum), api=2).compile(A, B)
    lines = str(caught.value).splitlines()
    assert len(lines) < 10
    assert "no_such_function(in_accum)" in Path(lines[-2].removeprefix("Source: ")).read_text()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CXX", "/no/such/g++", "CXX is '/no/such/g\\+\\+'"),
        ("PATH", "", "Neither g"),
        ("CUTLASS_PATH", "/no/such", "has no include"),
    ],
)
def test_a_missing_tool_is_named_with_its_remedy(monkeypatch, variable, value, message):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(ops.ToolchainError, match=message):
        ops.Gemm(api=2).compile(A, B)
