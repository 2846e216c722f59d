import argparse

import torch

from benchmarks import growth, interfaces, models, search
from benchmarks.measure import DEVICE
from pyg_dense.diagnostics.suite import describe_environment
from pyg_dense.diagnostics.timing import format_table

TABLES = {
    "knn": search.measure_knn,
    "fps": search.measure_fps,
    "ball": search.measure_ball,
    "models": models.measure_models,
    "layers": models.measure_layers,
    "graphs": models.measure_graph_types,
    "growth": growth.measure_growth,
    "interfaces": interfaces.measure_interfaces,
}

parser = argparse.ArgumentParser(
    "python -m benchmarks", description="Times pyg_dense beside the peers installed."
)
parser.add_argument("tables", nargs="*", help=f"some of {', '.join(TABLES)}; by default all")
names = parser.parse_args().tables or list(TABLES)
if unknown := set(names) - set(TABLES):
    parser.error(f"unknown tables: {', '.join(unknown)}")
print(*describe_environment(torch.device(DEVICE)).values(), "Times are medians in ms.", sep="\n")
for name in names:
    torch.manual_seed(0)
    print(f"\n{name}\n\n{format_table(TABLES[name]())}", flush=True)
