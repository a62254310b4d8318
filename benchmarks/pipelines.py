"""Generated TorchEasyRec pipelines: as in real ones, nearly all of the text is features."""

from __future__ import annotations

import random

_TRAIN_CONFIG = """\
train_config {
    sparse_optimizer {
        adagrad_optimizer { lr: 0.001 }
        constant_learning_rate {}
    }
    dense_optimizer {
        adam_optimizer { lr: 0.001 }
        exponential_decay_learning_rate { decay_size: 1000 decay_factor: 0.7 }
        part_optimizers {
            regex_pattern: "head\\\\..*"
            sgd_optimizer { lr: 0.01 }
        }
    }
    num_epochs: 1
    save_checkpoints_steps: 1000
}
"""
_ID_FEATURE = """\
feature_configs {{
    id_feature {{
        feature_name: "feature_{number}"
        expression: "user:feature_{number}"
        hash_bucket_size: {buckets}
        embedding_dim: 16
    }}
}}
"""
_RAW_FEATURE = """\
feature_configs {{
    # binned by quantile
    raw_feature {{
        feature_name: "feature_{number}"
        expression: "item:feature_{number}"
        boundaries: {boundaries}
        embedding_dim: 16
    }}
}}
"""


def pipeline(size: int, seed: int = 0) -> str:
    """A pipeline of about `size` bytes."""
    rng, features, names, length = random.Random(seed), [], [], 0
    while length < size:
        number = len(features)
        boundaries = sorted(round(rng.uniform(0, 100), 2) for _ in range(10))
        template = _RAW_FEATURE if number % 3 == 2 else _ID_FEATURE
        features.append(
            template.format(number=number, buckets=rng.randrange(10**6), boundaries=boundaries)
        )
        names.append(f'        feature_names: "feature_{number}"\n')
        length += len(features[-1]) + len(names[-1])
    model = f"model_config {{\n    feature_groups {{\n{''.join(names)}    }}\n}}\n"
    return f'model_dir: "experiments/run_{seed}"\n{_TRAIN_CONFIG}{"".join(features)}{model}'
