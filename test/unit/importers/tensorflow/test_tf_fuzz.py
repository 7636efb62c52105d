"""A short run of the random TensorFlow graphs in test/fuzz."""

from pathlib import Path

from processes import run_python

FUZZ = Path(__file__).parents[3] / "fuzz"


def test_random_graphs_agree_with_tensorflow(tmp_path):
    result = run_python(FUZZ / "run.py", "--tensorflow", 25, "--shrink", 5, "--out", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "tensorflow: 25 passed" in result.stdout
