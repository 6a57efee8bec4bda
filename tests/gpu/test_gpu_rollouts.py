"""A policy that acts on the GPU."""

import pytest

pytestmark = pytest.mark.gpu

ACTS = """
    import time, torch
    policy = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2)).cuda()
    optimizer = torch.optim.SGD(policy.parameters(), 0.01)
    for _ in range(6):
        states = torch.randn(32, 4, 8)
        for state in states:
            with torch.no_grad():
                policy(state.cuda()).argmax(1).cpu()
            time.sleep(0.02)
        for _ in range(12):
            optimizer.zero_grad()
            policy(states.flatten(0, 1).cuda()).square().mean().backward()
            optimizer.step()
"""


def test_collecting_experience_is_not_called_evaluation(shell):
    outcome = shell.script(ACTS)
    assert outcome.report["verdict"] == "rollout-stall", outcome.stderr
    assert outcome.report["findings"][0]["evidence"]["environments"] == 4
