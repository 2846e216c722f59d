from pyg_dense.nn import DRNetClassifier
from pyg_dense.train import Run, script
from pyg_dense.transforms import RandomScaleShift


def main(run: Run) -> None:
    """Train DRNet to classify the scanned objects of ScanObjectNN."""
    data = run.load_data("classification", "ScanObjectNN")
    augment = RandomScaleShift(scale=(2 / 3, 3 / 2), shift=0.2)
    model = run.build_model(DRNetClassifier, data.num_classes)
    run.fit(model, data, augment, recipe="paper")


if __name__ == "__main__":
    script(main)
