"""A graph network on molecule-sized graphs, with PyTorch Geometric's loader."""

import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
sizes = torch.randint(10, 50, (20000,)).tolist()
graphs = [
    Data(torch.randn(n, 16), torch.randint(n, (2, 2 * n)), y=torch.tensor([n % 2])) for n in sizes
]


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(GCNConv(width, 128) for width in (16, 128, 128))
        self.head = torch.nn.Linear(128, 2)

    def forward(self, batch):
        x = batch.x
        for layer in self.layers:
            x = layer(x, batch.edge_index).relu()
        return self.head(global_mean_pool(x, batch.batch))


model = Network().to(DEVICE)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
loader = DataLoader(graphs, 128, shuffle=True)
for _epoch in range(100):
    total = 0
    for batch in loader:
        batch = batch.to(DEVICE)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch), batch.y)
        loss.backward()
        optimizer.step()
        total += loss.item()
