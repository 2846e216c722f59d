"""The search functions beside their peers. Recall against float64 follows a time, unless it is 1."""

from collections.abc import Callable, Iterator

import torch
from scipy.spatial import KDTree
from torch import Tensor

from benchmarks.measure import BATCH_SIZE, DEVICE, ON_GPU, format_sizes, import_peer, sample_surfaces
from pyg_dense import Clouds, nn
from pyg_dense.diagnostics.inputs import get_ragged_sizes
from pyg_dense.diagnostics.timing import Row, format_value, measure_median_times

cluster, kdtree, fpsample = map(import_peer, ["torch_cluster", "pykdtree.kdtree", "fpsample"])
keops, flashlib, torch_fps = map(import_peer, ["pykeops.torch", "flashlib", "torch_fps"])


def compare_jobs(
    label: str, jobs: dict[str, Callable], recall: Callable[[object], float] | None = None
) -> Row:
    times = measure_median_times(jobs)
    speedups = [time / times["Ours"] for name, time in times.items() if name != "Ours"]
    row: Row = {"Input": label, "Speedup": format_value(min(speedups)) + "×" if speedups else ""}
    for name, job in jobs.items():
        job_recall = 1 if recall is None else recall(job())
        row[name] = format_value(times[name]) + ("" if job_recall == 1 else f" ({job_recall:.5f})")
    return row


def measure_knn_row(sizes: list[int], width: int, k: int) -> Row:
    x, batch = sample_surfaces(sizes, width), Clouds.from_sizes(sizes, DEVICE).batch
    clouds, is_small, num_threads = x.split(sizes), max(sizes) <= 10_000, torch.get_num_threads()
    groups = [x.view(len(sizes), -1, width)] if len(set(sizes)) == 1 else [cloud[None] for cloud in clouds]
    # Each job returns a list whose first entry starts with the neighbours of the first cloud.
    jobs = {"Ours": lambda: [nn.knn_graph(x, k, batch if len(sizes) > 1 else None, loop=True)[0]]}
    if not ON_GPU and (width == 3 or k <= 20):
        jobs["SciPy"] = lambda: [
            KDTree(c.numpy()).query(c.numpy(), k, workers=num_threads)[1] for c in clouds
        ]
    if kdtree and not ON_GPU and width == 3:
        jobs["pykdtree"] = lambda: [kdtree.KDTree(c.numpy()).query(c.numpy(), k)[1] for c in clouds]
    if is_small:
        jobs["cdist, topk"] = lambda: [torch.cdist(g, g).topk(k, largest=False).indices for g in groups]
    if keops and ON_GPU:
        lazy = [(keops.LazyTensor(g[:, :, None]), keops.LazyTensor(g[:, None])) for g in groups]
        jobs["KeOps"] = lambda: [((a - b) ** 2).sum(-1).argKmin(k, dim=2) for a, b in lazy]
    if flashlib and ON_GPU and is_small and (width == 3 or k <= 20):
        jobs["flashlib"] = lambda: [
            flashlib.flash_knn(g, g, k, return_distances=False).long() for g in groups
        ]
    if cluster and max(sizes) <= 100_000 and (ON_GPU or width == 3):
        jobs["torch-cluster"] = lambda: [cluster.knn(x, x, k, batch, batch)[1]]
    distance = torch.cdist(clouds[0][:200].double(), clouds[0].double())
    kth_distance = distance.topk(k, largest=False).values[:, -1:] * (1 + 1e-6)

    def recall(results: list) -> float:
        index = torch.as_tensor(results[0], device=DEVICE).reshape(-1, k)[: len(distance)].long()
        return float((distance.gather(1, index) <= kth_distance).double().mean())

    return compare_jobs(f"{format_sizes(sizes)}, {width}-D, k = {k}", jobs, recall)


def measure_knn() -> Iterator[Row]:
    for num_points, width, k in [
        (1024, 3, 21),
        (2048, 3, 33),
        (2048, 3, 100),
        (1024, 64, 20),
        (2048, 64, 100),
        (2048, 128, 100),
    ]:
        yield measure_knn_row([num_points] * BATCH_SIZE, width, k)
    yield measure_knn_row(get_ragged_sizes(BATCH_SIZE, 3000), 3, 16)
    yield measure_knn_row(get_ragged_sizes(BATCH_SIZE, 700), 96, 40)
    for num_points in (500, 1024, 100_000, 1_000_000):
        yield measure_knn_row([num_points], 3, 16)
    yield measure_knn_row([100_000], 64, 100)
    duplicates = sample_surfaces([100]).repeat(10_000, 1)[torch.randperm(1_000_000, device=DEVICE)]
    jobs = {"Ours": lambda: nn.knn_graph(duplicates, 16, loop=True)}
    yield compare_jobs("1 × 1,000,000 at 100 locations, 3-D, k = 16", jobs)


def measure_fps_row(sizes: list[int], ratio: float) -> Row:
    pos, batch = sample_surfaces(sizes), Clouds.from_sizes(sizes, DEVICE).batch
    jobs = {"Ours": lambda: nn.fps(pos, batch if len(sizes) > 1 else None, ratio, random_start=False)}
    if fpsample and not ON_GPU:
        clouds = [(cloud.numpy(), round(len(cloud) * ratio)) for cloud in pos.split(sizes)]
        tree_height = 3 if max(sizes) < 4000 else 7 if max(sizes) < 200_000 else 9
        jobs["fpsample, bucket"] = lambda: [
            fpsample.bucket_fps_kdline_sampling(*c, tree_height, 0) for c in clouds
        ]
    if torch_fps and len(set(sizes)) == 1 and max(sizes) <= (100_000 if ON_GPU else 20_000):
        dense = pos.view(len(sizes), -1, 3)
        args = (dense, torch.ones_like(dense[..., 0], dtype=torch.bool), round(sizes[0] * ratio))
        jobs["torch-fps"] = lambda: torch_fps.farthest_point_sampling(*args, random_start=False)
    if cluster and max(sizes) <= (100_000 if ON_GPU else 4096):
        jobs["torch-cluster"] = lambda: cluster.fps(pos, batch, ratio, random_start=False)
    return compare_jobs(f"{format_sizes(sizes)}, ratio = {ratio}", jobs)


def measure_fps() -> Iterator[Row]:
    for sizes in (
        [1024] * BATCH_SIZE,
        [2048] * BATCH_SIZE,
        get_ragged_sizes(BATCH_SIZE, 2500),
        [16_384] * 8,
        [100_000],
    ):
        yield measure_fps_row(sizes, 0.25)
    for ratio in (0.002, 0.05):
        yield measure_fps_row([1_000_000], ratio)


def measure_ball() -> Iterator[Row]:
    for sizes, r in (([1024] * BATCH_SIZE, 0.2), ([100_000], 0.02)):
        yield from measure_ball_rows(sample_surfaces(sizes), Clouds.from_sizes(sizes, DEVICE), r)


def measure_ball_rows(pos: Tensor, clouds: Clouds, r: float) -> Iterator[Row]:
    batch, rows = clouds.batch, nn.fps(pos, clouds, 0.25)
    x, coarse, coarse_batch = torch.randn(len(rows), 64, device=DEVICE), pos[rows], batch[rows]
    jobs = {"Ours": lambda: nn.radius(pos, coarse, r, batch, coarse_batch)}
    if cluster:
        jobs["torch-cluster"] = lambda: cluster.radius(pos, coarse, r, batch, coarse_batch)
    yield compare_jobs(f"radius, {format_sizes(clouds.sizes)}", jobs)

    def interpolate() -> Tensor:
        target, source = cluster.knn(coarse, pos, 3, coarse_batch, batch)
        weight = 1 / (coarse[source] - pos[target]).square().sum(1).clamp(min=1e-16).view(-1, 3, 1)
        return (x[source].view(-1, 3, 64) * weight).sum(1) / weight.sum(1)

    jobs = {"Ours": lambda: nn.knn_interpolate(x, coarse, pos, coarse_batch, batch)}
    yield compare_jobs(
        f"knn_interpolate, {format_sizes(clouds.sizes)}",
        jobs | ({"torch-cluster": interpolate} if cluster else {}),
    )
