import time

import torch
from common import DEVICE, FIXED, classifier, train_step

ENVIRONMENTS = 128 if FIXED else 8


def advance(states, actions):
    time.sleep(0 if FIXED else 0.01)  # blame
    return 0.5 * states + torch.randn_like(states) + 0.1 * actions[:, None]


policy, optimizer = classifier()
states = torch.randn(ENVIRONMENTS, 128)
for _ in range(5):
    experience = []
    for _ in range(512 // ENVIRONMENTS):
        with torch.no_grad():
            actions = policy(states.to(DEVICE)).argmax(1).cpu()
        experience.append((states, actions))
        states = advance(states, actions)
    seen, taken = (torch.cat(each).to(DEVICE) for each in zip(*experience, strict=True))
    for rows in [torch.randperm(512)[:256] for _ in range(24)]:
        train_step(policy, optimizer, seen[rows], taken[rows])
