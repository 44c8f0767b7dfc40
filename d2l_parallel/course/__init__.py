"""What only the course needs."""

from .networks import resnet50
from .stats import speed_stats

__all__ = ["resnet50", "speed_stats"]
