"""How a whole scan becomes a model's input, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScanConfig:
    """Lengths are in meters, or in the unit of the training files if those have no coordinate system.

    Attributes:
        voxel_size: The model sees one point of each voxel.
        crop_size: The number of voxels in a crop, which is a vertical column.
        scale: The length that is 1 in the model's input: the median radius of a crop.
        default_unit: The length of one unit of a file that has no coordinate system.
        feature_dropout: The probability that a training crop lacks an attribute. If it is positive, the model
            accepts files without that attribute.
    """

    voxel_size: float
    crop_size: int
    scale: float
    default_unit: float = 1.0
    feature_dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in ("voxel_size", "crop_size", "scale", "default_unit"):
            if not 0 < getattr(self, name) < float("inf"):
                raise ValueError(f"'{name}' must be positive and finite, not {getattr(self, name)}")
