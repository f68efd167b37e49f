import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_wheel_built_from_the_sdist_compiles_a_kernel(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "dist"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"cutlass_ops"}
        archive.extractall(tmp_path / "site")

    script = (
        "import cutlass_ops as ops; x = ops.TensorSpec((8, 8), 'f16');"
        "print(ops.__file__, len(ops.Gemm(api=2).compile(x, x).kernels[0].cubin))"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    file, size = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    ).split()
    assert Path(file).is_relative_to(tmp_path / "site")
    assert int(size) > 0
