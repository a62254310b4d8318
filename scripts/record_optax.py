"""Record optax's results in tests/data/optax.json, so that the tests need no JAX.

Run `pip install optax`, then `python scripts/record_optax.py`.
"""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

DESTINATION = Path(__file__).parent.parent / "tests" / "data" / "optax.json"
SHAPES = {"encoder.weight": (2, 3), "decoder.weight": (2, 2)}
UPDATES = 6
RATES = 40


def run(optimizer: optax.GradientTransformation, gradient_scale: float = 1) -> dict[str, Any]:
    """Return seeded weights and gradients, and the weights that `optimizer` makes of them."""
    random = np.random.default_rng(0)

    def draw(scale: float) -> dict[str, Any]:
        return {name: scale * random.normal(size=shape).round(2) for name, shape in SHAPES.items()}

    start = draw(1)
    gradients = [draw(gradient_scale) for _ in range(UPDATES)]
    weights, state = start, optimizer.init(start)
    for gradient in gradients:
        updates, state = optimizer.update(gradient, state, weights)
        weights = optax.apply_updates(weights, updates)
    return {"weights": start, "gradients": gradients, "expected": weights}


def adabelief(gradient_scale: float = 1, **changes: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "lr": 0.05,
        "betas": (0.9, 0.999),
        "eps": 1e-16,
        "eps_root": 1e-16,
        "weight_decay": 0,
        **changes,
    }
    optimizer = optax.chain(
        optax.scale_by_belief(*settings["betas"], settings["eps"], settings["eps_root"]),
        optax.add_decayed_weights(settings["weight_decay"]),
        optax.scale_by_learning_rate(settings["lr"]),
    )
    return {"settings": settings, **run(optimizer, gradient_scale)}


def schedules() -> list[dict[str, Any]]:
    curves = {
        "piecewise_constant_learning_rate { boundaries: [10, 25] factors: [0.5, 0.1] }": (
            optax.piecewise_constant_schedule(0.1, {10: 0.5, 25: 0.1})
        ),
        "exponential_decay_learning_rate { decay_size: 6 decay_factor: 0.5 staircase: false "
        "hold_size: 8 min_learning_rate: 0.01 }": optax.exponential_decay(
            0.1, 6, 0.5, transition_begin=8, end_value=0.01
        ),
        "exponential_decay_learning_rate { decay_size: 6 decay_factor: 0.5 staircase: true "
        "hold_size: 8 min_learning_rate: 0.01 }": optax.exponential_decay(
            0.1, 6, 0.5, transition_begin=8, staircase=True, end_value=0.01
        ),
        "exponential_decay_learning_rate { warmup_size: 5 warmup_learning_rate: 0.001 "
        "decay_size: 7 decay_factor: 0.6 staircase: false hold_size: 4 }": (
            optax.warmup_exponential_decay_schedule(0.001, 0.1, 5, 7, 0.6, transition_begin=4)
        ),
        "joined_learning_rate { phases { size: 8 constant_learning_rate {} } "
        "phases { size: 12 lr: 0.05 exponential_decay_learning_rate "
        "{ decay_size: 4 decay_factor: 0.7 staircase: false } } "
        "phases { lr: 0.02 cosine_annealing_learning_rate { T_max: 15 } } }": optax.join_schedules(
            [
                optax.constant_schedule(0.1),
                optax.exponential_decay(0.05, 4, 0.7),
                optax.cosine_decay_schedule(0.02, 15),
            ],
            boundaries=[8, 20],
        ),
    }
    return [
        {
            "config": f"dense_optimizer {{ sgd_optimizer {{ lr: 0.1 }} {text} }}",
            "rates": [float(curve(step)) for step in range(RATES)],
        }
        for text, curve in curves.items()
    ]


def multi_adam() -> dict[str, Any]:
    late = optax.join_schedules([optax.constant_schedule(0.0), optax.constant_schedule(0.02)], [3])
    optimizer = optax.multi_transform(
        {
            "late": optax.adam(late, b2=0.95, eps=1e-6),
            "rest": optax.adam(0.05, b2=0.95, eps=1e-6),
        },
        {"encoder.weight": "late", "decoder.weight": "rest"},
    )
    config = (
        "dense_optimizer { adam_optimizer { lr: 0.05 beta2: 0.95 eps: 1e-6 } "
        'part_optimizers { module: "encoder" '
        "piecewise_constant_learning_rate { boundaries: [3] learning_rates: [0, 0.02] } } }"
    )
    return {"config": config, **run(optimizer)}


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    record = {
        "version": optax.__version__,
        "adabelief": {
            "defaults": adabelief(),
            "large epsilons": adabelief(betas=(0.7, 0.9), eps=0.02, eps_root=0.003),
            "no eps_root": adabelief(eps=1e-8, eps_root=0, gradient_scale=2**-26),
            "no momentum": adabelief(betas=(0, 0.9), eps=0.5),
            "weight decay": adabelief(weight_decay=0.3),
            "tiny gradients": adabelief(gradient_scale=2**-26),
            "huge gradients": adabelief(gradient_scale=2**50),
            "zero gradients": adabelief(gradient_scale=0),
        },
        "schedules": schedules(),
        "multi_adam": multi_adam(),
    }
    lines = [
        f"{json.dumps(key)}: {json.dumps(value, default=lambda array: array.tolist())}"
        for key, value in record.items()
    ]
    DESTINATION.parent.mkdir(exist_ok=True)
    DESTINATION.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
