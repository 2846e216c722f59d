"""Simulated frames of a spinning laser scanner in a street: uneven density, occlusion, coordinates only."""

from pathlib import Path

import numpy as np

ROAD, SIDEWALK, BUILDING, CAR, POLE, TRUNK, FOLIAGE, FENCE, PERSON = range(1, 10)

_SENSOR_HEIGHT = 1.8
_MAX_RANGE = 70


def simulate_frame(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The points and labels of 64 beams in a random street of boxes and ellipsoids."""
    generator = np.random.default_rng(seed)
    uniform = generator.uniform
    azimuth, elevation = np.meshgrid(np.linspace(0, 2 * np.pi, 1200), np.radians(np.linspace(-24, 8, 64)))
    rays = np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)], -1).reshape(-1, 3)
    rays = rays / np.linalg.norm(rays, axis=1, keepdims=True) + 1e-9
    ranges, labels = np.full(len(rays), np.inf), np.zeros(len(rays), np.uint8)

    def add_solid(label, center, radii, is_round=False, penetration=0.0):
        origin, direction = (np.array([0, 0, _SENSOR_HEIGHT]) - center) / radii, rays / radii
        if is_round:
            a, b = np.square(direction).sum(1), direction @ origin
            root = np.sqrt((b * b - a * (origin @ origin - 1)).clip(0))
            near, far = (-b - root) / a, (-b + root) / a
        else:
            first, second = (-1 - origin) / direction, (1 - origin) / direction
            near, far = np.minimum(first, second).max(1), np.maximum(first, second).min(1)
        depth = near + generator.exponential(penetration, len(rays))
        is_hit = (near > 0) & (depth < far) & (depth < ranges)
        ranges[is_hit], labels[is_hit] = depth[is_hit], label

    add_solid(ROAD, [0, 0, -1], [200, 200, 1])
    for side in (-1, 1):
        curb = uniform(4, 8)
        add_solid(SIDEWALK, [0, side * (curb + 50), 0], [200, 50, uniform(0.08, 0.16)])
        for x in np.arange(-60, 60, 13) + uniform(-3, 3, 10):
            add_solid(BUILDING, [x, side * (curb + uniform(10, 15)), 0], [uniform(3, 7), 4, uniform(3, 14)])
            add_solid(FENCE, [x, side * (curb + uniform(3, 4)), 0], [uniform(1, 5), 0.05, uniform(1, 2.2)])
        for x in uniform(-50, 50, 7):
            y, length = side * (curb - uniform(1, 1.6)), uniform(1.8, 2.6)
            add_solid(CAR, [x, y, 0.6], [length, 0.85, 0.35])
            add_solid(CAR, [x - 0.3, y, 1], [0.7 * length, 0.8, uniform(0.4, 0.9)], True)
        for x, y in zip(uniform(-45, 45, 8), side * (curb + uniform(0.5, 5, 8)), strict=True):
            height, radius = uniform(3, 6), uniform(0.08, 0.25)
            add_solid(TRUNK, [x, y, 0], [radius, radius, height], True)
            add_solid(FOLIAGE, [x, y, height + 0.5], uniform(1.2, 2.6, 3), True, 1.0)
        for kind, radii in ((POLE, [0.1, 0.1, 6]), (PERSON, [0.25, 0.25, 1.7]), (FOLIAGE, [1, 1, 1.2])):
            for x in uniform(-35, 35, 5):
                center = [x, side * (curb + uniform(0.3, 3)), 0]
                add_solid(kind, center, radii * uniform(0.75, 1.25, 3), True, 0.3 * (kind == FOLIAGE))
    is_kept = (ranges < _MAX_RANGE) & (generator.random(len(rays)) < 0.92)
    pos = rays[is_kept] * generator.normal(ranges[is_kept], 0.02)[:, None]
    pos[:, 2] += pos[:, :2] @ uniform(-0.03, 0.03, 2)
    return pos, labels[is_kept]


def write_street_scans(directory: Path) -> None:
    """Four training frames and three test frames."""
    import laspy

    for seed, split in enumerate(["train"] * 4 + ["test"] * 3):
        las = laspy.create(point_format=6)
        las.header.scales = np.full(3, 0.001)
        las.xyz, las.classification = simulate_frame(seed)
        (directory / split).mkdir(parents=True, exist_ok=True)
        las.write(directory / split / f"{seed}.laz")
