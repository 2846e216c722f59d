"""Whole scans, which are streamed, thinned to voxels block by block, and cut into crops."""
