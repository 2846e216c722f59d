"""Converts the label codes in a user's files."""

from collections.abc import Callable

from torch import Tensor

from pyg_dense.config.model_card import ModelCard


def map_codes(codes: Tensor, map_code: Callable[[int], int]) -> Tensor:
    distinct, inverse = codes.unique(return_inverse=True)
    return codes.new_tensor([map_code(code) for code in distinct.tolist()])[inverse]


def encode_codes(codes: Tensor, card: ModelCard) -> Tensor:
    """The model's output index for each code, or -1 for one that is missing or ignored."""
    indices = {"-1": -1} | {name: index for index, name in enumerate(card.labels)}

    def encode_code(code: int) -> int:
        name = str(card.label_mapping.map_code(code))
        if name not in indices:
            raise ValueError(
                f"the data have the label {name}, which the model lacks; --ignore-label {name} leaves it out"
            )
        return indices[name]

    return map_codes(codes, encode_code)
