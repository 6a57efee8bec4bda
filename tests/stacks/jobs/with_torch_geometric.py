import torch
from shared import FAULT, Clock
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN, global_mean_pool

sizes = torch.randint(60, 120, (1000,)).tolist()
graphs = [Data(torch.randn(size, 16), torch.randint(size, (2, 4 * size))) for size in sizes]
model, clock, history = GCN(16, 192, 3, 1), Clock(), []
optimizer = torch.optim.Adam(model.parameters())
for _ in range(8):
    for batch in DataLoader(graphs, 32, shuffle=True):
        optimizer.zero_grad()
        scores = model(batch.x, batch.edge_index)
        global_mean_pool(scores, batch.batch).square().mean().backward()
        optimizer.step()
        clock.tick(batch.num_graphs)
        if FAULT:
            history += scores.flatten().tolist()
            median = sorted(history)[len(history) // 2]  # blame
clock.log()
