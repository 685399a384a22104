"""Kinds of head that break the contract, which mypy must notice."""

from typing import Any

import numpy as np

import episodic_trainer as et


class WithoutTemperature(et.NormalKind):
    def sample(self, output: np.ndarray, rng: np.random.Generator) -> np.ndarray:  # wrong
        return output


class KindByName(et.HeadActivation):
    def output_kind(self) -> str:  # wrong
        return 'normal'


class WithoutLoss(et.FeatureHead):
    def make_layers(self, n_features: int, output_shape: tuple[int, ...]) -> Any:
        return None

    def forward(self, layers: Any, features: Any, noise: Any) -> Any:
        return features


WithoutLoss()  # wrong
