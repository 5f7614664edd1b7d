"""Flags, presets, and mistakes that are refused before anything is trained."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import pytest

import rljax
from rljax import _cli
from rljax._cli import build, flags
from rljax._runs import objects, presets, schema
from tests.cli.tiny import TRAIN, without


def resolve(line):
    command, given = flags.parse(line.split())
    env = rljax.envs.make(given["env"])
    resolved = build.resolve(command, env, given)
    return resolved, objects.make_algorithms([resolved])[0], objects.make_trainer(env, resolved)


@pytest.mark.parametrize("algorithm", [rljax.PPO, rljax.VPG])
def test_every_field_is_a_flag_with_its_docstring_as_help(algorithm):
    known = {k: x for group in flags.COMMANDS["train"][1].values() for k, x in group.items()}
    docs = " ".join(" ".join(cls.__doc__ for cls in algorithm.__mro__[:2]).replace("`", "").split())
    for field in dataclasses.fields(algorithm):
        if field.name != "optimizer":
            assert known[field.name].help
            assert f"{field.name}: {known[field.name].help}" in docs


@pytest.mark.parametrize("command", flags.COMMANDS)
def test_help_lists_every_flag(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        _cli.main([command, "--help"])
    text = capsys.readouterr().out
    for group in flags.COMMANDS[command][1].values():
        assert all(schema.flag(name) in text for name in group)


def test_flags_reach_the_algorithm_and_the_network():
    resolved, vpg, trainer = resolve(
        "train Pendulum-v1 --algorithm VPG --steps 1e6 --anneal-steps none --learning-rate 2e-3 "
        "--entropy-coef -1e-3 --max-grad-norm None --num-epochs 3 --baseline linear "
        "--positive-advantages --network gru --carry-size 5 --hidden-sizes 7 --continuous beta"
    )
    assert resolved["steps"] == 1_000_000
    assert (vpg.learning_rate, vpg.entropy_coef, vpg.max_grad_norm) == (2e-3, -1e-3, None)
    assert (vpg.num_epochs, vpg.baseline, vpg.positive_advantages) == (3, "linear", True)
    network, obs = trainer._runner.policy.model.network, jnp.zeros(3)
    params = jax.eval_shape(network.init, jax.random.key(0), obs)
    policy, value, carry = jax.eval_shape(network.apply, params, obs, network.initial_carry)
    assert (type(policy), value, carry["actor"].shape) == (rljax.Beta, None, (5,))
    assert (3, 7) in [x.shape for x in jax.tree.leaves(params)]


@pytest.mark.parametrize(
    ("env", "envs", "length", "epochs", "minibatches", "rate", "entropy", "normalized"),
    [
        ("CartPole-v1", 4, 128, 4, 4, 2.5e-4, 0.01, False),
        ("Pendulum-v1", 1, 2048, 10, 32, 3e-4, 0.0, True),
    ],
)
def test_the_cleanrl_preset_is_the_published_set_up(
    monkeypatch, env, envs, length, epochs, minibatches, rate, entropy, normalized
):
    monkeypatch.setattr(objects, "Trainer", lambda env, network, **options: options)
    resolved, ppo, options = resolve(f"train {env} --preset cleanrl --steps {100 * envs * length}")
    assert options == dict(
        stagger=False,
        num_envs=envs,
        rollout_length=length,
        normalize_obs=normalized,
        normalize_rewards=normalized,
        reward_clip=10 if normalized else None,
        unit_free=False,
        mesh=None,
    )
    assert (ppo.num_epochs, ppo.num_minibatches, ppo.entropy_coef) == (epochs, minibatches, entropy)
    assert ppo.learning_rate == rljax.anneal(rate, 0, 100)
    assert (ppo.gamma, ppo.gae_lambda, ppo.value_coef, ppo.max_grad_norm) == (0.99, 0.95, 0.5, 0.5)
    assert (ppo.clip_epsilon, ppo.value_clip_epsilon) == (0.2, 0.2)
    assert (ppo.clip_epsilon_high, ppo.target_kl, ppo.kl_coef) == (None, None, None)
    assert ppo.normalize_advantages == "minibatch"
    network = [resolved[name] for name in ("network", "hidden_sizes", "activation", "shared")]
    assert network == ["mlp", [64, 64], "tanh", False]
    # Adam's first step is g / (|g| + ε), which is a half where g = ε.
    adam, gradient = ppo.optimizer(1.0), jnp.full(1, 1e-5)
    step = jax.jit(lambda: adam.update(gradient, adam.init(gradient), gradient)[0])()
    assert step[0] == pytest.approx(-0.5, rel=1e-3)


@pytest.mark.parametrize("algorithm", ["ppo", "vpg"])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Hybrid-v0"])
def test_the_defaults_are_accepted(env, algorithm):
    resolved, made, _ = resolve(f"train {env} --algorithm {algorithm}")
    assert (type(made).__name__, resolved["reward_clip"]) == (algorithm.upper(), None)


def test_presets_hold_only_real_settings():
    assert schema.RUN["preset"].choices == tuple(presets.NAMED)
    for by_actions in presets.NAMED.values():
        for by_algorithm in by_actions.values():
            for algorithm, values in by_algorithm.items():
                known = schema.RUN | schema.FIELDS[algorithm] | schema.NETWORK
                assert values.keys() <= known.keys()


class Showing:
    """A task with the given observation."""

    action_space = rljax.Discrete(3)

    def __init__(self, obs):
        self.obs = obs

    def reset(self, key):
        return None, self.obs

    def step(self, key, state, action):
        no = jnp.zeros((), bool)
        return None, rljax.TimeStep(obs=self.obs, reward=jnp.zeros(()), terminated=no, truncated=no)


def settings_for(obs, **given):
    resolved = build.resolve("train", Showing(obs), {"env": "Showing"} | given)
    return resolved


def test_the_network_and_the_normaliser_follow_from_the_observation():
    screen = jnp.zeros((40, 40, 3), jnp.uint8)
    resolved = settings_for(screen)
    assert (resolved["network"], resolved["normalize_obs"]) == ("cnn", False)
    resolved = settings_for(screen[:10, :10])
    assert (resolved["network"], resolved["normalize_obs"]) == ("mlp", True)
    with pytest.raises(ValueError, match="--normalize-obs has no effect"):
        settings_for(screen > 0, normalize_obs=True)


@pytest.mark.parametrize("shape", [(84, 84, 4), (4, 84, 84), (84, 84)])
def test_the_cleanrl_preset_puts_no_mlp_on_pixels(shape):
    with pytest.raises(ValueError, match="no set-up for pixels"):
        settings_for({"screen": jnp.zeros(shape, jnp.uint8)}, preset="cleanrl")
    assert settings_for(jnp.zeros(shape), preset="cleanrl", network="cnn")["network"] == "cnn"


def test_privileged_entries_go_to_the_critic_alone():
    obs = {"state": jnp.zeros(2), "privileged_state": jnp.zeros(3)}
    assert settings_for(obs)["critic_only"] == ["privileged_state"]
    assert settings_for(obs, critic_only=[], shared=True)["critic_only"] == []
    for without_critic in (dict(shared=True), dict(algorithm="vpg", baseline=None)):
        with pytest.raises(ValueError, match="only a separate critic may see privileged_state"):
            settings_for(obs, **without_critic)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("3", 3), ("-1e-3", -1e-3), (".5", 0.5), ("+2", 2), ("False", False), ("None", None)],
        *[("3m", "3m"), ('"7"', "7"), ("a/b.xml", "a/b.xml"), ('{"a": [1]}', {"a": [1]})],
    ],
)
def test_an_option_is_json_or_a_bare_word(text, value):
    _, given = flags.parse(
        ["train", "X", "--env-option", f"a={text}", "--env-option", "b=1", "c=2"]
    )
    assert repr(given["env_option"]) == repr({"a": value, "b": 1, "c": 2})


@pytest.mark.parametrize("command", flags.COMMANDS)
def test_every_flag_that_takes_several_values_collects_them(command):
    known = {k: x for group in flags.COMMANDS[command][1].values() for k, x in group.items()}
    for name, setting in known.items():
        word, values = schema.flag(name), ["a=1", "b=2"] if setting.kind is dict else ["1", "2"]
        try:
            together = flags.parse([command, "X", word, *values])
        except ValueError:
            assert setting.kind not in (list, dict) and not (command == "sweep" and setting.traced)
            continue
        if command != "plot":
            assert flags.parse([command, "X", word, values[0], word, values[1]]) == together


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("trian", "invalid choice"),
        ("train", "needs an environment"),
        ("sweep", "needs an environment"),
        ("train cartpol-v1", "Did you mean 'CartPole-v1'"),
        ("train gymnasium:cartpol-v1", "Did you mean 'gymnasium:CartPole-v1'"),
        ("train CartPole-v1 Pendulum-v1", "unexpected argument 'Pendulum-v1'"),
        ("train CartPole-v1 --algorithm vpg --preset cleanrl", "no set-up for vpg"),
        ("train CartPole-v1 --algorithm vpg --clip-epsilon 0.1", "no setting of --algorithm vpg"),
        (
            "train CartPole-v1 --algorithm vpg --baseline linear --value-coef 0.5",
            "--value-coef has no effect",
        ),
        (
            "train CartPole-v1 --algorithm vpg --softplus-entropy --entropy-coef 0",
            "no effect without entropy_coef",
        ),
        ("train --resume nowhere", "nowhere is not a run folder: there is no such folder"),
        ("evaluate nowhere", "no such folder"),
        ("evaluate .", "it has no config.json"),
        ("evaluate . --num-episodes 0", "--num-episodes must be at least 1"),
        ("plot nowhere", "no such folder"),
    ],
)
def test_a_mistake_is_named(refused, tmp_path, line, message):
    refused(message, *line.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--learning_rate 0.1", "no flag --learning_rate. Did you mean '--learning-rate'"),
        ("--learning-rate 0.1 0.2", "takes one value; `rljax sweep` takes several"),
        ("--learning-rate fast", "--learning-rate must be a finite number"),
        ("--learning-rate nan", "--learning-rate must be a finite number"),
        ("--learning-rate 1e39", "--learning-rate must be a finite number"),
        ("--learning-rate -1", "learning_rate.*-1"),
        ("--learning-rate None", "learning_rate must be a number"),
        ("--gamma 1.5", "gamma.*1.5"),
        ("--max-grad-norm 0", "for no limit, pass --max-grad-norm None"),
        ("--no-normalize-rewards --reward-clip 5", "--reward-clip has no effect without"),
        ("--env-option gravity", "takes NAME=VALUE"),
        ("--env-option gravty=3", "no option 'gravty'.*gravity"),
        ("--env-option gravity=nan", "gravity must be finite"),
        ("--env-option gravity=1,5", "JSON or a bare word"),
        ("--env-option gravity=__import__('os')", "JSON or a bare word"),
        ("--env-option gravity=1 gravity=2", "gravity twice; `rljax sweep` takes several"),
        ("--eval-every 1e6", "--eval-every 1000000 has no effect"),
        ("--opponent random", "--opponent needs several agents"),
        ("--init-from nowhere", "nowhere is not a run folder"),
        ("--critic-only secret", "critic_only.*secret"),
        ("--devices 8", "--devices is 8, and there are 4"),
        ("--devices 3", "num_envs=4.*3"),
        ("--seed -1", "--seed must be at least 0"),
        ("--num-envs 2.5", "--num-envs must be a whole number"),
        ("--hidden-sizes 8 0", "--hidden-sizes must be at least 1"),
        ("--algorithm dqn", "--algorithm must be one of ppo, vpg"),
        ("--normalize-advantages yes", "normalize_advantages.*minibatch"),
        ("--steps 127", "--steps 127 is less than one iteration, which takes 128 steps"),
        ("--anneal-to 0 --anneal-steps 256", "learning rate is 0 after 256"),
        ("--anneal-steps None", "--anneal-to has no effect"),
        ("--horizon-growth 0.5", "--horizon-growth must be at least 1"),
        ("--horizon-growth 2 --gamma 1", "--horizon-growth has no effect without a --gamma below"),
        ("--hidden-sizes --activation relu", "--activation has no effect"),
        ("--carry-size 4", "--carry-size is no setting of --network mlp"),
        ("--continuous beta", "continuous.*no Box"),
        ("--num-minibatches 129", "num_minibatches=129 exceeds the 128 samples"),
        ("--num-envs 1e9 --rollout-length 1e3 --steps 1e12", r"at least [\d,.]+ GiB of memory"),
        ("--hidden-sizes 1e7 1e7", r"at least [\d,.]+ GiB of memory"),
    ],
)
def test_a_bad_value_is_named_and_leaves_no_folder(refused, tmp_path, line, message):
    refused(message, *without("--hidden-sizes", TRAIN), *line.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("package", "argv"),
    [("gymnax", ["train", "gymnax:Acrobot-v1"]), ("tensorboardX", [*TRAIN, "--tensorboard"])],
)
def test_a_missing_package_is_named(refused, monkeypatch, package, argv):
    monkeypatch.setitem(sys.modules, package, None)
    refused(f"pip install .*{package}", *argv)


def test_an_unforeseen_error_gives_its_traceback_on_request(cli, refused, monkeypatch):
    monkeypatch.setattr(rljax.envs, "make", lambda name: {}["display"])
    refused("KeyError: 'display'.*RLJAX_TRACEBACK=1", *TRAIN)
    monkeypatch.setenv("RLJAX_TRACEBACK", "1")
    with pytest.raises(KeyError):
        cli(*TRAIN)


def test_a_lone_run_takes_one_core_unless_told_otherwise(cli, monkeypatch):
    asked = []
    monkeypatch.setattr(rljax, "configure_cpu", asked.append)
    for argv in (["train"], ["evaluate", "nowhere"], ["sweep"]):
        cli(*argv, status=1)
    cli("train", "--devices", 3, status=1), cli("train", "--devices", "all", status=1)
    assert asked == [1, 1, None, 3, None]
