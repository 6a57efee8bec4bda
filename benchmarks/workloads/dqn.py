"""Deep Q-learning as tutorials write it: act, store, sample from a list, update."""

import collections
import random

import numpy as np
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
policy, target = (
    nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    ).to(DEVICE)
    for _ in "ab"
)
optimizer = torch.optim.AdamW(policy.parameters(), 1e-4, amsgrad=True)
memory, state = collections.deque(maxlen=10000), np.zeros(4)
for _frame in range(10**6):
    with torch.no_grad():
        action = policy(torch.tensor(state, dtype=torch.float32, device=DEVICE)).argmax().item()
    following = 0.9 * state + np.random.normal(action - 0.5, 0.1, 4)
    memory.append(
        [
            torch.tensor(each, dtype=torch.float32, device=DEVICE)
            for each in (state, action, -abs(following).sum(), following)
        ]
    )
    state = following
    if len(memory) < 128:
        continue
    states, actions, rewards, nexts = map(
        torch.stack, zip(*random.sample(memory, 128), strict=True)
    )
    with torch.no_grad():
        wanted = rewards + 0.99 * target(nexts).max(1).values
    loss = nn.functional.smooth_l1_loss(
        policy(states).gather(1, actions.long()[:, None])[:, 0], wanted
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    target.load_state_dict(
        {k: 0.005 * v + 0.995 * target.state_dict()[k] for k, v in policy.state_dict().items()}
    )
