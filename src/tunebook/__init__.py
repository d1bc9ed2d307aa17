"""Fine-tuning recipes on a thin shared core."""

from tunebook import compat

compat.install()
