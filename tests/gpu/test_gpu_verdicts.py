"""Verdicts that only a GPU can get wrong."""

import pytest
from planted import WITH_OPTIMIZER

pytestmark = pytest.mark.gpu


def test_a_job_that_touches_the_gpu_once_is_not_on_it(shell):
    job = """
        import time
        kept = torch.ones(10, device="cuda")
        for _ in range(60):
            step(), time.sleep(0.02)
    """
    assert shell.script(WITH_OPTIMIZER, job).report["verdict"] == "not-on-gpu"


@pytest.mark.paced
def test_many_reads_are_host_sync_and_get_no_graph(shell):
    job = """
        model.cuda()
        x, sizes = x.cuda(), torch.ones(200, device="cuda").unbind()
        for _ in range(40):
            total = sum([each.item() for each in sizes])
            step(x)
    """
    outcome = shell.script(WITH_OPTIMIZER, job)
    finding = outcome.report["findings"][0]
    assert finding["rule"] == "host-sync" and ".item()" in finding["where"][0]["code"]
    assert "CUDA graph" not in outcome.stderr and outcome.report["what_if"]["gpu_2x"] < 1.2
