"""Trains a small transformer whose layers are `@ops.jit` functions, beside the same model in eager PyTorch."""

import torch
import torch.nn.functional as F

import cutlass_ops as ops

VOCABULARY, WIDTH, HEADS, TOKENS, DEPTH = 256, 128, 2, 64, 2


def embed(tokens, table):
    return F.embedding(tokens, table)


def rotated(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(x.dtype)


def project(x, norm, weight, cos, sin):
    heads = F.linear(F.rms_norm(x, (WIDTH,), norm, 1e-5), weight).unflatten(-1, (3 * HEADS, -1))
    q, k, v = heads.transpose(1, 2).chunk(3, dim=1)
    return rotated(q, cos, sin), rotated(k, cos, sin), v


def feed_forward(x, attended, out, norm, gate, up, down):
    x = x + F.linear(attended.transpose(1, 2).flatten(2), out)
    h = F.rms_norm(x, (WIDTH,), norm, 1e-5)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


def unfused_loss(x, weight, target):
    return F.cross_entropy(F.linear(x, weight).float().flatten(0, 1), target.flatten())


def train(embed, project, feed_forward, loss_of, steps=60):
    """The loss at each step. The task is to continue sequences that count up in steps of 1 to 4."""
    torch.manual_seed(0)
    shapes = [(WIDTH,), (3 * WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH,), *[(2 * WIDTH, WIDTH)] * 2, (WIDTH, 2 * WIDTH)]
    shapes = [(VOCABULARY, WIDTH), *shapes * DEPTH]
    weights = [(torch.randn(s) * 0.05 if s[1:] else torch.ones(s)).cuda().requires_grad_() for s in shapes]
    half = WIDTH // HEADS // 2
    angles = (torch.arange(TOKENS)[:, None] * 1e4 ** (-torch.arange(half) / half)).cuda()
    optimizer, losses = torch.optim.AdamW(weights, lr=3e-3), []
    for _ in range(steps):
        start, stride = torch.randint(VOCABULARY, (32, 1)), torch.randint(1, 5, (32, 1))
        tokens = ((start + stride * torch.arange(TOKENS + 1)) % VOCABULARY).cuda()
        table, *rest = (weight.bfloat16() for weight in weights)
        x = embed(tokens[:, :-1], table)
        for layer in (rest[first : first + 7] for first in range(0, len(rest), 7)):
            attended = F.scaled_dot_product_attention(
                *project(x, *layer[:2], angles.cos(), angles.sin()), is_causal=True
            )
            x = feed_forward(x, attended, *layer[2:])
        (loss := loss_of(x, table, tokens[:, 1:])).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    eager = train(embed, project, feed_forward, unfused_loss)
    fused = train(*map(ops.jit, (embed, project, feed_forward)), ops.nn.linear_cross_entropy)
    for step in range(0, len(eager), 10):
        print(f"step {step:2}: eager {eager[step]:.3f}, fused {fused[step]:.3f}")
