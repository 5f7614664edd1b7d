"""GRPO with LoRA: the model and the loss against NumPy, the frozen base, and the real weights."""

import re
import runpy

import jax
import numpy as np
import pytest

import rljax
from examples import grpo_lora
from examples.grpo_lora import GROUP, GRPO, gpt2, train
from tests.learning.linear import KEY, ONE_STEP
from tests.support import assert_close, distance

LAYERS, WIDTH, HEAD, VOCABULARY = 2, 128, 64, 3000


def random_base():
    """Weights with the names and the layout of GPT-2's file."""
    rng, d = np.random.default_rng(0), WIDTH
    block = {"ln_1": (d,), "attn.c_attn": (d, 3 * d), "attn.c_proj": (d, d)}
    block |= {"ln_2": (d,), "mlp.c_fc": (d, 4 * d), "mlp.c_proj": (4 * d, d)}
    layers = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    shapes = {"wte.weight": (VOCABULARY, d), "wpe.weight": (16, d)}
    for name, shape in (layers | {"ln_f": (d,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {
        f"transformer.{name}": rng.normal(bool(re.search("ln_..w", name)), 0.1, shape).astype("f")
        for name, shape in shapes.items()
    }


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


def numpy_gpt2(params, tokens):
    """One token and one head at a time, with each adapter added into its matrix."""
    w = {k.removeprefix("transformer."): x.astype(float) for k, x in params["base"].items()}
    for i, (a, b) in enumerate(zip(*params["lora"], strict=True)):
        w[f"h.{i}.attn.c_attn.weight"] += a @ b

    def norm(name, x):
        return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    logits, seen = [], [[] for _ in range(LAYERS)]
    for t, token in enumerate(tokens):
        x = w["wte.weight"][token] + w["wpe.weight"][t]
        for i in range(LAYERS):
            seen[i].append(dense(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x)))
            q, k, v = np.split(np.array(seen[i]), 3, axis=1)
            parts = [slice(start, start + HEAD) for start in range(0, WIDTH, HEAD)]
            heads = [softmax(k[:, h] @ q[-1, h] / np.sqrt(HEAD)) @ v[:, h] for h in parts]
            x = x + dense(f"h.{i}.attn.c_proj", np.concatenate(heads))
            u = dense(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x))
            gelu = u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3)))
            x = x + dense(f"h.{i}.mlp.c_proj", gelu)
        logits.append(w["wte.weight"] @ norm("ln_f", x))
    return np.array(logits)


def test_the_model_is_gpt2_with_its_adapters():
    rng, tokens = np.random.default_rng(1), np.array([5, 2999, 0, 5, 71])
    lora = rng.normal(0, 0.1, (LAYERS, WIDTH, 2)), rng.normal(0, 0.3, (LAYERS, 2, 3 * WIDTH))
    params = {"base": random_base(), "lora": lora}
    assert_close(jax.jit(gpt2)(params, tokens), numpy_gpt2(params, tokens), 1e-4)


def test_the_loss_is_the_papers():
    rng, shape = np.random.default_rng(0), (4, 2 * GROUP)
    base, lora = rng.normal(size=(2, 5, 5))
    (obs, action), drift = rng.integers(5, size=(2, *shape)), rng.normal(0, 0.3, shape)
    rewards, old, expected = rng.random((2, GROUP)), np.zeros(shape), 0
    for b, (prompt, answer) in enumerate(np.ndindex(rewards.shape)):
        group = rewards[prompt]
        advantage = (group[answer] - group.mean()) / group.std(ddof=1)
        for t in 2, 3:
            new, reference = (softmax(x[obs[t, b]])[action[t, b]] for x in (base + lora, base))
            old[t, b], ratio = np.log(new) - drift[t, b], np.exp(drift[t, b])
            gain = min(ratio * advantage, np.clip(ratio, 0.8, 1.2) * advantage)
            kl = reference / new - np.log(reference / new) - 1
            expected -= (gain - 0.04 * kl) / 2 / rewards.size

    t = np.indices(shape)[0]
    flags = dict(terminated=t == 3, truncated=t < 0, context=t < 2)
    reward = (t == 3) * rewards.ravel()
    steps = rljax.Trajectory(obs=obs, action=action, reward=reward, log_prob=old, **flags)
    network = rljax.Network(
        lambda *_: {"base": base, "lora": lora},
        lambda params, obs: (rljax.Categorical((params["base"] + params["lora"])[obs]), None),
    )
    learner = rljax.Learner(network)
    state = learner.init(KEY, GRPO(**ONE_STEP, normalize_advantages="none"), obs[0, 0])
    assert_close(learner.update(KEY, state, steps)[1]["loss"], expected)


@pytest.mark.slow
def test_the_base_is_frozen_and_in_no_program(tmp_path, monkeypatch):
    monkeypatch.setattr(grpo_lora, "UPDATES", 2)
    base, prompts, scored = jax.device_put(random_base()), [[1, 2, 3], [4, 5, 6]], []
    size = sum(x.nbytes for x in base.values())

    def score(answer):
        scored.append(answer)
        return answer[0] % 2

    def programs():
        return {path.name: path.stat().st_size for path in tmp_path.iterdir()}

    # Newer JAX would turn a large constant into an argument, and hide it.
    limit = jax.config.jax_embedded_constants_max_bytes
    jax.config.update("jax_embedded_constants_max_bytes", size)
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        (first, *_), (state, text, _) = train(KEY, base, prompts, score)
        sizes = programs()
        jax.jit(lambda x: gpt2(state.params, x))(text[:, 0])
    finally:
        jax.config.update("jax_dump_ir_to", "")
        jax.config.update("jax_embedded_constants_max_bytes", limit)

    # The last one closed over the weights, and shows what that would look like.
    assert max(sizes.values()) < size / 4 and max(programs().values()) > size
    assert any("sample" in name for name in sizes)
    assert all(state.params["base"][name] is x for name, x in base.items())
    assert sum(x.nbytes for x in jax.tree.leaves(state.opt_state)) < size / 20
    assert distance(state.params["lora"], first.params["lora"]) > 1e-3
    assert text[:3].T.tolist() == [prompts[0]] * GROUP + [prompts[1]] * GROUP
    assert text[3:].T.tolist() == scored[-2 * GROUP :]


@pytest.mark.slow
@pytest.mark.timeout(900)  # The first run downloads the weights.
def test_distilgpt2_writes_english_and_learns_to_write_digits(capsys):
    pytest.importorskip("huggingface_hub"), pytest.importorskip("tokenizers", "1")
    names = runpy.run_path(grpo_lora.__file__, run_name="__main__")
    shares = [int(x) for x in re.findall(r"^ *(\d+)% have", capsys.readouterr().out, re.M)]
    assert len(shares) == grpo_lora.UPDATES
    assert shares[0] < 35 and np.mean(shares[-5:]) > 75

    words = names["words"]
    params = {"base": names["base"], "lora": (np.zeros((6, 768, 1)), np.zeros((6, 1, 2304)))}
    tokens = np.array(words.encode("He is the President of the United").ids)
    assert words.decode([int(jax.jit(gpt2)(params, tokens)[-1].argmax())]) == " States"
