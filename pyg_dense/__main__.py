from pyg_dense.cli import app

app(prog_name="pyg-dense")
