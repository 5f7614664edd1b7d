"""Published set-ups, which `--preset NAME` takes in place of the recipe.

They are keyed as in config.json. Actions are "continuous" if any part is a `Box`.
"""

from rljax._runs.schema import Settings

_CLEANRL: Settings = {
    "network": "mlp",
    "hidden_sizes": [64, 64],
    "activation": "tanh",
    "unit_free": False,
    "anneal_to": 0.0,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip_epsilon": 0.2,
    "value_clip_epsilon": 0.2,
    "value_coef": 0.5,
    "max_grad_norm": 0.5,
    "normalize_advantages": "minibatch",
    # It applies only where rewards are scaled.
    "reward_clip": 10.0,
}

NAMED: dict[str, dict[str, dict[str, Settings]]] = {
    "cleanrl": {
        "discrete": {
            "ppo": {
                **_CLEANRL,
                "steps": 500_000,
                "num_envs": 4,
                "rollout_length": 128,
                "num_epochs": 4,
                "num_minibatches": 4,
                "learning_rate": 2.5e-4,
                "entropy_coef": 0.01,
                "normalize_obs": False,
                "normalize_rewards": False,
            },
        },
        "continuous": {
            "ppo": {
                **_CLEANRL,
                "steps": 1_000_000,
                "num_envs": 1,
                "rollout_length": 2048,
                "num_epochs": 10,
                "num_minibatches": 32,
                "learning_rate": 3e-4,
                "entropy_coef": 0.0,
                "normalize_obs": True,
                "normalize_rewards": True,
            },
        },
    },
}
