"""Runs the services, or a worker's following ranks, on Ray.

Ray is optional, so import `ranks` and `replicas` only after `setup.require_ray` has passed.
"""
