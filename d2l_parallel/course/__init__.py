"""What only the course needs."""

from .networks import resnet50

__all__ = ["resnet50"]
