from pyg_dense.nn import CurveNetClassifier
from pyg_dense.train import Run, script


def main(run: Run) -> None:
    """Train CurveNet to classify ModelNet shapes."""
    data = run.load_data("classification", "ModelNet40")
    model = run.build_model(CurveNetClassifier, data.num_classes)
    run.fit(model, data)


if __name__ == "__main__":
    script(main)
