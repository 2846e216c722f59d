from pyg_dense.nn import DRNetSegmenter
from pyg_dense.train import Run, script
from pyg_dense.transforms import RandomScaleShift


def main(run: Run) -> None:
    """Train DRNet to segment the parts of ShapeNet shapes."""
    data = run.load_data("segmentation", "ShapeNet")
    augment = RandomScaleShift(scale=(2 / 3, 3 / 2), shift=0.2)
    model = run.build_model(DRNetSegmenter, data.num_classes, data.num_categories)
    run.fit(model, data, augment, recipe="paper")


if __name__ == "__main__":
    script(main)
