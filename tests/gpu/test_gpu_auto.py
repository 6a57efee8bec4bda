"""What `run --auto` switches in a job on a GPU."""

import pytest
from probe.real_runs import both

from whyidle.model.plan import Block

pytestmark = pytest.mark.gpu

COPYING = """
    import sys, torch
    torch.manual_seed(0)
    sys.built = 0
    def collate(samples):
        sys.built += 1
        return torch.stack(samples)
    model = torch.nn.Sequential(torch.nn.LazyLinear(64), torch.nn.Dropout()).cuda()
    model(torch.ones(1, 64).cuda())
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(400, 64), 8, True, collate_fn=collate)
    for batch in loader:
        optimizer.zero_grad()
        x, is_pinned = batch.to("cuda"), batch.is_pinned()
        batch.zero_()  # A copy that did not block might still be in flight.
        (model(x) - x).square().mean().backward()
        optimizer.step()
    print(model[0].weight.tolist(), torch.rand(1, device="cuda").item())
    print(sys.built if is_pinned else 50)
"""


def test_workers_and_pinning_leave_the_weights_identical(shell):
    on = {"workers": "2", "pin_memory": "true"}
    blocks = [Block(5, 3, fixes=each) for each in (on, {}, on)]
    built, reasons = both(shell, COPYING, blocks=blocks)
    assert built < 25 and not reasons.strip()


def test_only_a_routine_emptying_of_a_small_cache_is_skipped(shell):
    job = """
        import torch
        weight = torch.ones(8, device="cuda", requires_grad=True)
        optimizer, skipped = torch.optim.SGD([weight], 0.01), []
        def is_skipped(size):
            torch.empty(size, dtype=torch.uint8, device="cuda")
            torch.cuda.empty_cache()
            return torch.cuda.memory_reserved() >= size
        for step in range(40):
            weight.square().sum().backward()
            optimizer.step()
            size = torch.cuda.mem_get_info()[0] // 2 if step == 35 else 2**26
            skipped += [is_skipped(size) for _ in range(8)]
            if step == 30:
                assert not is_skipped(2**26), "as between two stages"
        assert not skipped[8 * 35], "another library may need so much"
        print(weight.tolist())
        print(sum(skipped))
    """
    blocks = [Block(1, 1, fixes={"empty_cache": "rare"})]
    assert both(shell, job, blocks=blocks, allowed="exact")[0] > 0
