"""A point or grid family as an image, for videos."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from lightmeta.spec import Scene

HEIGHT = 256


def draw_scene(scene: Scene, position: Sequence[float]) -> np.ndarray:
    """The walls in black, the goal in red and the agent in blue: ``[height, width, 3]``."""
    left, right, bottom, top = scene.bounds
    unit = HEIGHT / (top - bottom)
    image = Image.new("RGB", (round((right - left) * unit), HEIGHT), "white")
    pen = ImageDraw.Draw(image)

    def pixel(point: Sequence[float]) -> tuple[float, float]:
        return (point[0] - left) * unit, (top - point[1]) * unit

    for wall in scene.walls:
        pen.line([pixel(point) for point in wall], "black", 3)
    if scene.goal is not None:
        pen.circle(pixel(scene.goal), max(3, scene.goal_radius * unit), outline="red", width=2)
    pen.circle(pixel(position), 5, "blue")
    return np.array(image)
