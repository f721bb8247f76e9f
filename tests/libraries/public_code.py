"""Tiny models and optimisers from public packages, unchanged. The tests' study files import this too."""

import importlib
import sys
from collections import namedtuple
from importlib import metadata

import torch
import torch.nn.functional as F
from torch import nn

Case = namedtuple("Case", "make_model data loss engine")


def import_torchvision():
    """One built for CUDA finds none of its own operators beside a CPU torch, and then fails on these two."""
    mismatched = "+cpu" in torch.__version__ and "+cpu" not in metadata.version("torchvision")
    if mismatched and "torchvision" not in sys.modules:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou) -> Tensor")
    importlib.import_module("torchvision")


import_torchvision()

import lightning  # noqa: E402, F401
import timm.optim  # noqa: E402
import torch_geometric.nn as geometric  # noqa: E402
import transformers  # noqa: E402
import x_transformers  # noqa: E402

_generator = torch.Generator().manual_seed(0)
ROWS = 20  # two batches of 8 and a short one
TOKENS = torch.randint(32, (ROWS, 9), generator=_generator)
IMAGES = torch.randn(ROWS, 3, 16, 16, generator=_generator)
LABELS = torch.arange(ROWS) % 3
NODES = torch.randn(ROWS, 5, generator=_generator)
EDGES = torch.randint(ROWS, (2, 60), generator=_generator)

_TINY = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def causal(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **_TINY, bos_token_id=0, eos_token_id=1, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def llama():
    return causal("llama", intermediate_size=32, num_key_value_heads=1)


def bert():
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**_TINY, intermediate_size=32, num_labels=3, **still)
    return transformers.BertForSequenceClassification(config)


def own_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def next_token(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def classify_nodes(model, nodes, y):
    return F.cross_entropy(model(NODES, EDGES)[nodes], y)


def decoder(**options):
    layers = x_transformers.Decoder(dim=16, depth=1, heads=2, attn_dim_head=8, **options)
    return x_transformers.TransformerWrapper(num_tokens=32, max_seq_len=8, attn_layers=layers)


def cached_gcn():
    layers = [geometric.GCNConv(5, 8, cached=True), geometric.GCNConv(8, 3, cached=True)]
    steps = [(layers[0], "x, edges -> x"), nn.Tanh(), (layers[1], "x, edges -> x")]
    return geometric.Sequential("x, edges", steps)


def vision(name, **options):
    return lambda: timm.create_model(name, num_classes=3, **options)


_VIT = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 1}
_GRAPH = (torch.arange(ROWS), LABELS)
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}

# `engine` is what `compiled` picks for two runs.
MODELS = {
    "llama": Case(llama, (TOKENS,), own_loss, "native"),
    "gpt2": Case(lambda: causal("gpt2", **_NO_DROPOUT), (TOKENS,), own_loss, "native"),
    "mamba": Case(lambda: causal("mamba", state_size=4), (TOKENS,), own_loss, "native"),
    "bert": Case(bert, (TOKENS, LABELS), lambda model, x, y: model(x, labels=y).loss, "native"),
    "vit": Case(vision("vit_tiny_patch16_224", **_VIT, num_heads=2), (IMAGES, LABELS), classify, "native"),
    "convnext": Case(
        vision("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 8, 8), patch_size=1),
        (IMAGES, LABELS),
        classify,
        "native",
    ),
    "gcn": Case(lambda: geometric.GCN(5, 8, 2, 3), _GRAPH, classify_nodes, "native"),
    "cached gcn": Case(cached_gcn, _GRAPH, classify_nodes, "native"),
    "sage": Case(lambda: geometric.GraphSAGE(5, 8, 2, 3), _GRAPH, classify_nodes, "native"),
    "gat": Case(lambda: geometric.GAT(5, 8, 2, 3), _GRAPH, classify_nodes, "native"),
    "geometric linear": Case(lambda: geometric.Linear(5, 3), (NODES, LABELS), classify, "native"),
    "decoder": Case(decoder, (TOKENS,), next_token, "native"),
    "rotary decoder": Case(
        lambda: decoder(rotary_pos_emb=True, ff_glu=True), (TOKENS,), next_token, "native"
    ),
    "alibi decoder": Case(lambda: decoder(alibi_pos_bias=True), (TOKENS,), next_token, "native"),
}
