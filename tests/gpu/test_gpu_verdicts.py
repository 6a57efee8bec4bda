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


@pytest.mark.paced
def test_a_loop_that_is_blamed_for_its_reads_does_not_make_the_model_too_small(shell):
    job = """
        model.cuda()
        x, tensors = x.cuda(), torch.ones(90, 8, device="cuda").unbind()
        for _ in range(40):
            for tensor in tensors:
                square = tensor.flatten().mul(tensor).sum()
                square.item()
            step(x)
    """
    assert shell.script(WITH_OPTIMIZER, job).rules == ["host-sync"]
