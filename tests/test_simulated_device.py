import subprocess
import sys
from pathlib import Path


def test_the_checks_on_the_simulated_device_pass(tmp_path):
    """They need their own process. Alone: pytest tests/simulated/check_*.py"""
    checks = sorted(Path(__file__).parent.glob("simulated/check_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}/inner", *checks]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert checks
    assert done.returncode == 0, done.stdout + done.stderr
