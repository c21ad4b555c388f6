import subprocess
import sys

import psutil

from milbench.runtime.processes import end_session

ORPHAN = """
import subprocess
print(subprocess.Popen(["sleep", "60"], process_group=0, stdout=subprocess.DEVNULL).pid)
"""


def test_an_orphan_in_a_group_of_its_own_ends_with_its_session():
    """As a Ray worker does whose node was killed while it started."""
    with subprocess.Popen(
        [sys.executable, "-c", ORPHAN], stdout=-1, start_new_session=True
    ) as leader:
        orphan = psutil.Process(int(leader.stdout.read()))
    with subprocess.Popen(["sleep", "60"]) as bystander:
        end_session(leader.pid)
        assert bystander.poll() is None
        bystander.kill()
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE
