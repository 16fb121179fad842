import re
import subprocess
import sys

from scripts.environment import ROOT
from scripts.servers.ports import is_listening


def test_the_demo_takes_a_checkout_through_workerd_and_leaves_nothing_running(tmp_path):
    # Started as a user would: by a Python that has none of the project's packages.
    command = [sys._base_executable, ROOT / "scripts/demo.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    story = [
        r"Dispatched order-1: Order\(",
        r"reserve +complete",
        r"approval +waiting",
        r"Sending the approval",
        r"charge +complete",
        r"ship +complete",
        r"Result: Receipt\(order=Order\(.*\), charge_id='charge-1', shipment_id='shipment-1'\)",
        r"The provider holds 1 charge",
    ]
    assert re.search(".*".join(story), result.stdout, re.DOTALL), result.stdout
    worker_port, provider_port = map(int, re.findall(r"127\.0\.0\.1:(\d+)", result.stdout))
    assert not is_listening(worker_port)
    assert not is_listening(provider_port)
