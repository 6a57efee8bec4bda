"""A ViT-B in bf16, with a fused optimizer and pinned batches, whose loss is read every step."""

import os
import sys

import timm
import torch

with torch.device("cuda"):
    model = timm.create_model("vit_base_patch16_224")
if "RANK" in os.environ:
    torch.distributed.init_process_group("nccl")
    if "--fsdp" in sys.argv:
        for part in (*model.blocks, model):
            torch.distributed.fsdp.fully_shard(part)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
pictures = torch.randint(255, (256, 3, 224, 224), dtype=torch.uint8)
data = [(pictures[n % 256], n % 256) for n in range(10**5)]
for images, labels in torch.utils.data.DataLoader(data, 128, num_workers=4, pin_memory=True):
    with torch.autocast("cuda", torch.bfloat16):
        logits = model(images.cuda(non_blocking=True) / 255)
        loss = torch.nn.functional.cross_entropy(logits, labels.cuda(non_blocking=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    last = loss.item()
