"""What `run --auto` switches in a job on a GPU."""

import pytest
from test_read_ahead import both

from whyidle.model.plan import Block

pytestmark = pytest.mark.gpu

COPYING = """
    import sys, torch
    torch.manual_seed(0)
    sys.built = 0
    def collate(samples):
        sys.built += 1
        return torch.stack(samples)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout()).cuda()
    optimizer, buffer = torch.optim.Adam(model.parameters()), torch.empty(8, 64)
    loader = torch.utils.data.DataLoader(torch.randn(400, 64), 8, True, collate_fn=collate)
    for batch in loader:
        optimizer.zero_grad()
        x, y = batch.to("cuda"), buffer.copy_(batch).cuda()
        assert not batch.is_pinned() and batch.to("cuda", torch.half).dtype == torch.half
        batch.zero_(), buffer.zero_()  # While the copies may be in flight.
        (model(x) - y).square().mean().backward()
        optimizer.step()
        torch.cuda.empty_cache()
    print(model[0].weight.tolist(), torch.rand(1, device="cuda").item())
    print(sys.built)
"""


def test_workers_and_copies_that_do_not_block_leave_the_weights_identical(shell):
    on = {"workers": "2", "pin_memory": "true", "empty_cache": "rare"}
    blocks = [Block(2, 3, fixes=each) for each in (on, {}, on)]
    built, reasons = both(shell, COPYING, blocks=blocks)
    assert built < 25 and not reasons.strip()
