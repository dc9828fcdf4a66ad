"""Print the operations of a loss's XLA graph that make a pass of their own over the logits, or block a fusion."""

import re

import torch
import torch_xla

import xentw

device = torch_xla.device()
logits = torch.randn(24, 1000).bfloat16().to(device).requires_grad_()
target, weight = torch.randint(1000, (24,)).to(device), torch.rand(1000).to(device)
loss = xentw.cross_entropy(logits, target, weight=weight, ignore_index=1, label_smoothing=0.1)
loss.backward()
graph = torch_xla._XLAC._get_xla_tensors_hlo([logits.grad, loss])
large = set(re.findall(r"(%\S+) = \w+\[(?:1,)?24,1000\]", graph))
lines = [(line, re.search(r" (reduce|gather|scatter)\(", line)) for line in graph.splitlines()]
print(*(kind[1] for line, kind in lines if kind and large & set(re.findall(r"%[\w.-]+", line))))
