"""Fine-tunes distilgpt2 for a few steps on the Zen of Python, clipping with gradnorm."""

import subprocess
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradnorm

NAME = "distilbert/distilgpt2"
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(NAME)
model.to(device).train()
text = subprocess.check_output([sys.executable, "-m", "this"], text=True)
tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids.to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

for step in range(5):
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    norm = gradnorm.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    print(f"step {step}  loss {loss.item():.3f}  gradient norm {norm.item():.3f}")
