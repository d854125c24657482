"""The HMSTUNet network (Zhao, He, Peng and Lu, Sensors 26(1):333, 2026)."""

from .encoder import PretrainedWeightsError
from .network import STRIDE, HMSTUNet, ModelConfig

__all__ = ["STRIDE", "HMSTUNet", "ModelConfig", "PretrainedWeightsError"]
