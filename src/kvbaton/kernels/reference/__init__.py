"""The operations in plain torch: what the tests compare the fast kernels with.

It computes in float32, torch's fastest type on most processors. Its results vary in their last
bits with the batch and the chunking.
"""
