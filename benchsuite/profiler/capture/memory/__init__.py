"""Follows the memory that an allocator's trace does not explain: saved tensors, and the pools of CUDA graphs."""
