from pyg_dense.nn import CurveNetNormalEstimator
from pyg_dense.train import Run, script


def main(run: Run) -> None:
    """Train CurveNet to estimate the normals of ModelNet shapes."""
    data = run.load_data("normals", "ModelNet40")
    # The paper's width is 2. A narrow model learns the built-in shapes in minutes on a laptop.
    width = 2 if run.options.data else 0.5
    model = run.build_model(CurveNetNormalEstimator, width=width, signed=data.card.signed_normals)
    run.fit(model, data)


if __name__ == "__main__":
    script(main)
