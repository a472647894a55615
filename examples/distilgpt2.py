"""Loads distilgpt2 from the Hugging Face hub, tensor-parallel. No rank reads the whole model.

pip install transformers
torchrun --standalone --nproc-per-node 2 examples/distilgpt2.py
"""

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardwright as sw

NAME = "distilbert/distilgpt2"
PROMPT = "The best way to learn a language is"
# GPT-2 stores a linear layer's weight as (inputs, outputs).
BY_OUTPUT = {"weight": Shard(1), "bias": Shard(0)}
BY_INPUT = {"weight": Shard(0), "bias": Replicate()}


def download():
    return snapshot_download(NAME, allow_patterns=["*.json", "model.safetensors"])


def parallelize(model, mesh):
    """Cuts the vocabulary and every linear layer across the mesh."""

    def cut(layer, placements):
        for name, placement in placements.items():
            shard = sw.shard_full_tensor(layer.get_parameter(name), [placement], mesh)
            layer.register_parameter(name, torch.nn.Parameter(shard))

    def run_on_mesh(layer):
        layer.register_forward_pre_hook(lambda _, args: DTensor.from_local(args[0], mesh))
        layer.register_forward_hook(lambda _, args, output: output.full_tensor())

    cut(model.transformer.wte, {"weight": Shard(0)})
    model.lm_head.weight = model.transformer.wte.weight
    run_on_mesh(model.transformer.wte)
    run_on_mesh(model.lm_head)
    for block in model.transformer.h:
        cut(block.attn.c_attn, BY_OUTPUT)
        cut(block.attn.c_proj, BY_INPUT)
        cut(block.mlp.c_fc, BY_OUTPUT)
        cut(block.mlp.c_proj, BY_INPUT)
        for layer in block.attn.c_attn, block.attn.c_proj, block.mlp:
            run_on_mesh(layer)


def load(folder):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    parallelize(model, init_device_mesh("cpu", (dist.get_world_size(),)))
    report = sw.load_safetensors(model, folder)
    return model.eval(), report


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder = download()
    model, report = load(folder)
    print(f"rank {dist.get_rank()} read {report.bytes_read:,} bytes\n", end="", flush=True)

    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    with torch.no_grad():
        for _ in range(10):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], dim=1)
    if dist.get_rank() == 0:
        print(tokenizer.decode(ids[0]))
    dist.destroy_process_group()
