"""Geometry and fused neighbourhood maths. Nothing here has parameters."""
