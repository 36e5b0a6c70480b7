"""A round of PULSELoCo restated in NumPy, sharing no code and no bit tricks with the library."""

import numpy as np

F = np.float32


def spacing(x):
    """The distance between neighbouring BF16 numbers at the magnitude of x."""
    _, exponent = np.frexp(np.maximum(np.abs(x).astype(np.float64), 2.0**-126))
    return np.ldexp(1.0, exponent - 8)


def bf16(x):
    return (np.rint(x.astype(np.float64) / spacing(x)) * spacing(x)).astype(F)


def contribute(theta, error, local, settings):
    """Returns what is sent, the new buffer, and the mass that the clamp dropped."""
    unclamped = error + (theta - local)
    limit = F(2**15)
    if settings.step_bound is not None:
        limit = np.maximum(spacing(bf16(theta)), 2.0**-126).astype(F) + F(settings.step_bound)
    s = np.clip(unclamped, -limit, limit)
    send = np.abs(s) >= 2.0**-48
    if settings.exchange != "dense":
        before, after = bf16(theta), bf16(theta - F(settings.gate_gain) * s)
        send &= (before != after) | (np.signbit(before) != np.signbit(after))
    q = s
    if settings.exchange == "pulse":
        q = (np.sign(s) * 2.0 ** np.rint(np.log2(np.where(send, np.abs(s), 1).astype(np.float64)))).astype(F)
    q = np.where(send, q, F(0))
    return q, s - q, unclamped.astype(np.float64) - s


def outer_step(theta, momentum, sent, steps, settings):
    mu, alpha = F(settings.outer_momentum), F(settings.outer_lr)
    g = sum(sent, np.zeros_like(theta)) * F(max(steps) / sum(steps))
    momentum = mu * momentum + g
    momentum = np.where(np.abs(momentum) < 2.0**-100, F(0), momentum)
    return theta - alpha * (mu * momentum + g), momentum


def dither_step(base, settings):
    floor = 2.0 ** np.rint(np.log2(4 * settings.inner_steps * settings.lr))
    return np.clip(spacing(base), floor, floor * 2**15)


def quantize(base, w, steps, settings):
    """What a dithered trainer sends: whole steps, as many as its bound allows."""
    step, limit = dither_step(base, settings), 127
    if settings.step_bound is not None:
        bound = settings.step_bound * max(1, steps / settings.inner_steps)
        limit = np.minimum(1 + bound // step, 127)
    return (np.clip(np.rint((base - w) / step), -limit, limit) * step).astype(F)


def dithered_outer_step(theta, momentum, sent, steps, settings):
    total = np.sum(sent, axis=0, dtype=np.float64).astype(F)
    g = total * F(min(settings.inner_steps, max(steps)) / sum(steps))
    return outer_step(theta, momentum, [g], [1], settings)


def agreement(sent, index):
    signs = np.sign(np.array(sent, np.float64))
    others = signs.sum(0) - signs[index]
    return signs[index] @ others / np.linalg.norm(signs[index]) / np.linalg.norm(others)
