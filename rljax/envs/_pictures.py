"""Paints one state of each built-in task, and the action taken in it, with a Pillow `ImageDraw`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rljax._core.records import PyTree
from rljax.envs._classic import CartPole, Pendulum
from rljax.envs._hybrid import Hybrid

SIZE = WIDTH, HEIGHT = 1200, 720
_DARK, _GREY, _BLUE, _ORANGE = "#333333", "#cccccc", "#0072b2", "#e69f00"
Point = tuple[float, float]


def _cart_pole(pen: Any, env: CartPole, env_state: PyTree, action: PyTree) -> None:
    x, _, angle, _ = env_state[0]
    # Pixels to the metre, such that the track and the pole both fit.
    scale, ground = min(200, 220 / float(env.half_length)), 580
    left, right, centre = (WIDTH / 2 + scale * metres for metres in (-2.4, 2.4, x))
    pen.line([(0, ground), (WIDTH, ground)], _GREY, 4)
    for edge in (left, right):
        pen.line([(edge, ground - 40), (edge, ground)], _GREY, 6)
    pen.rounded_rectangle([centre - 55, ground - 60, centre + 55, ground], 8, _DARK)
    _rod(pen, (centre, ground - 60), angle, 2 * float(env.half_length) * scale, 18)
    _arrow(pen, (centre, ground + 50), 90 if action == 1 else -90)


def _pendulum(pen: Any, env: Pendulum, env_state: PyTree, action: PyTree) -> None:
    pivot, length = (WIDTH / 2, HEIGHT / 2), min(300, 240 * float(env.length))
    pen.line([pivot, (pivot[0], pivot[1] - length - 30)], _GREY, 4)
    # A positive angle, and a positive torque, turn anticlockwise.
    _rod(pen, pivot, -env_state[0][0], length, 36)
    _arrow(pen, (pivot[0], pivot[1] - 60), -140 * float(action[0] / env.max_torque))


def _hybrid(pen: Any, env: Hybrid, env_state: PyTree, action: PyTree) -> None:
    obs = env_state["obs"]
    for top, choice, worth in ((110, "item", "prices"), (300, "buyer", "bids")):
        pen.text((60, top + 60), choice, _DARK, anchor="lm", font_size=36)
        for i, (value, legal) in enumerate(
            zip(obs[worth], obs["action_mask"][choice], strict=True)
        ):
            box = [240 + 230 * i, top, 430 + 230 * i, top + 120]
            edge = _ORANGE if i == action[choice] else None
            pen.rounded_rectangle(box, 14, _BLUE if legal else _GREY, edge, 12)
            pen.text((box[0] + 95, top + 60), f"{value:.2f}", "white", anchor="mm", font_size=44)
    target, aim = (680 + 440 * float(x[0]) for x in (obs["target"], action["aim"]))
    pen.text((60, 570), "aim", _DARK, anchor="lm", font_size=36)
    pen.line([(240, 570), (1120, 570)], _GREY, 6)
    _disc(pen, (target, 570), 30, _BLUE)
    pen.line([(aim, 520), (aim, 620)], _ORANGE, 12)


def _rod(pen: Any, pivot: Point, angle: float, length: float, width: int) -> None:
    """`angle` is clockwise from upright."""
    tip = pivot[0] + length * np.sin(angle), pivot[1] - length * np.cos(angle)
    pen.line([pivot, tip], _BLUE, width)
    _disc(pen, tip, width / 2, _BLUE)
    _disc(pen, pivot, width * 0.7, _GREY)


def _arrow(pen: Any, start: Point, length: float) -> None:
    """Points right, or left for a negative length."""
    (x, y), head = start, np.sign(length) * 24
    pen.line([start, (x + length, y)], _ORANGE, 10)
    pen.polygon([(x + length, y - 16), (x + length, y + 16), (x + length + head, y)], _ORANGE)


def _disc(pen: Any, centre: Point, radius: float, colour: str) -> None:
    x, y = centre
    pen.ellipse([x - radius, y - radius, x + radius, y + radius], colour)


PAINTERS: dict[str, Callable[..., None]] = {
    "CartPole-v1": _cart_pole,
    "Pendulum-v1": _pendulum,
    "Hybrid-v0": _hybrid,
}
